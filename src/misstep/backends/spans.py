"""Attention over long paths on a CPU, which reads keys where they lie.

A span is a run of neighbouring keys together with all the queries that see it, so a shared prefix is one
span and is read once. Each span is attended to alone, and a query's results are merged by their
log-sum-exps, as in Hydragen and ring attention.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from misstep.backends import attention_kernel
from misstep.backends.tree import Tree

LONG_PATH = 512
"""Beyond this many tokens, copying a path's keys costs more than attending to it span by span."""
FEW_QUERIES, FEW_KEYS = 16, 32
"""A span with no more than this many of each is not worth a call of its own."""


@dataclass(frozen=True)
class Span:
    rows: range
    keys: slice
    causal: bool = False
    """In a causal span the keys are the rows' own, so that each row sees those up to itself."""
    source: int = 0
    """Source 0 is the tree's keys, and each further number is a stem's."""

    def queries(self, states: Tensor) -> Tensor:
        """Take the span's rows of [key heads, tokens, ...]."""
        return states[:, self.rows.start : self.rows.stop]


@dataclass(frozen=True)
class Scattered:
    """This gathers the keys of replies that are being written side by side, for one call in all."""

    rows: Tensor
    """The rows are padded to [replies, queries]."""
    real: Tensor
    """These are the places in the flattened `rows` that are not padding."""
    keys: Tensor
    """The keys are padded to [replies, keys]."""
    bias: Tensor
    """The bias has shape [replies, queries, keys]."""

    @classmethod
    def of(cls, replies: list[tuple[range, list[int]]]) -> "Scattered":
        """Pad each reply's rows and keys. The last of its keys are those of its rows."""
        counts, lengths = (np.array([[len(part)] for part in parts]) for parts in zip(*replies, strict=True))
        steps = np.arange(counts.max())
        clipped = np.minimum(steps, counts - 1)
        rows = np.array([[rows.start] for rows, _ in replies]) + clipped
        keys = np.array([keys + keys[:1] * (lengths.max() - len(keys)) for _, keys in replies])
        hidden = np.arange(lengths.max()) > (lengths - counts + clipped)[:, :, None]
        bias = np.where(hidden, np.float32("-inf"), np.float32(0))
        return cls(*map(torch.from_numpy, (rows, np.flatnonzero(steps < counts), keys, bias)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> list[Tensor]:
        """Return the output and log-sum-exp of the real rows, as [key heads, rows, heads for each, ...]."""
        repeats, (replies, size) = query.shape[2], self.rows.shape
        query = query.index_select(1, self.rows.flatten()).view(len(query), replies, size * repeats, -1)
        key, value = (
            states.index_select(1, self.keys.flatten()).unflatten(1, self.keys.shape)
            for states in (key, value)
        )
        bias = self.bias.repeat_interleave(repeats, dim=1).unsqueeze(0).to(query.dtype)
        results = attention_kernel.flash(query, key, value, attn_mask=bias, scale=scale)
        return [part.unflatten(2, (size, -1)).flatten(1, 2).index_select(1, self.real) for part in results]


@dataclass(frozen=True)
class Spans:
    """This says which keys each query sees. It is built once for a forward pass, and serves every layer."""

    spans: list[Span]
    scattered: Scattered | None
    rows: Tensor
    """This gives the row that each partial result belongs to, span after span."""

    @classmethod
    def of(cls, tree: Tree, nodes: Sequence[int], stems: int = 0, gathers: bool = False) -> "Spans":
        """Lay out the queries at `nodes`, which also see all of each stem. `gathers` allows no gradient."""
        spans = [Span(range(len(nodes)), slice(None), source=1 + stem) for stem in range(stems)]
        chains = list(_chains(tree, nodes, gathers))
        loose: dict[range, list[int]] = {rows: [] for rows in chains if gathers and len(rows) <= FEW_QUERIES}
        for keys, readers in _shared_runs(tree, nodes, chains):
            if len(keys) <= FEW_KEYS:
                for rows in readers:
                    loose.get(rows, []).extend(keys)
                readers = [rows for rows in readers if rows not in loose]
            spans += [Span(rows, slice(keys.start, keys.stop)) for rows in _joined(readers)]
        spans += [
            Span(rows, slice(nodes[rows[0]], nodes[rows[-1]] + 1), causal=True)
            for rows in chains
            if rows not in loose
        ]
        replies = [(rows, keys + [nodes[row] for row in rows]) for rows, keys in loose.items()]
        owners = np.concatenate([np.arange(r.start, r.stop) for r in (*(s.rows for s in spans), *loose)])
        return cls(spans, Scattered.of(replies) if replies else None, torch.from_numpy(owners))

    def attend(self, query: Tensor, sources: Sequence[Tensor], scale: float | None) -> Tensor:
        """Attend to the keys and values that alternate in `sources`. All are [tokens, heads, width]."""
        return _Attend.apply(self, scale or query.shape[-1] ** -0.5, query, *sources)


def _chains(tree: Tree, nodes: Sequence[int], gathers: bool) -> Iterator[range]:
    """Split the rows into lines of descent. One that will not be gathered has neighbouring keys."""
    breaks = [
        row
        for row in range(1, len(nodes))
        if not tree.parents[nodes[row]] == nodes[row - 1] == nodes[row] - 1
    ]
    start = 0
    for row, end in pairwise([*breaks, len(nodes)]):
        if not (gathers and end - start <= FEW_QUERIES and tree.parents[nodes[row]] == nodes[row - 1]):
            yield range(start, row)
            start = row
    yield range(start, len(nodes))


def _shared_runs(
    tree: Tree, nodes: Sequence[int], chains: list[range]
) -> Iterator[tuple[range, list[range]]]:
    """Yield each run of neighbouring ancestors with the chains that descend from all of it."""
    reaches: defaultdict[int, list[tuple[int, range]]] = defaultdict(list)
    for rows in chains:
        for run in tree.runs(tree.parents[nodes[rows.start]]):
            reaches[run.start].append((run.stop, rows))
    for first, readers in reaches.items():
        for start, stop in pairwise([first, *sorted({reach for reach, _ in readers})]):
            yield range(start, stop), [rows for reach, rows in readers if reach >= stop]


def _joined(chains: list[range]) -> list[range]:
    joined: list[range] = []
    for rows in chains:
        start = joined.pop().start if joined and joined[-1].stop == rows.start else rows.start
        joined.append(range(start, rows.stop))
    return joined


def _by_key_head(states: Tensor, key_heads: int) -> Tensor:
    """Turn [tokens, heads, width] into [key heads, tokens, heads for each, width]."""
    return states.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _read(span: Span, sources: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return sources[2 * span.source][:, span.keys], sources[2 * span.source + 1][:, span.keys]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Spans, scale: float, query: Tensor, *sources: Tensor) -> Tensor:
        query = _by_key_head(query, sources[0].shape[1])
        sources = tuple(states.transpose(0, 1) for states in sources)
        parts = [
            attention_kernel.forward(span.queries(query), *_read(span, sources), span.causal, scale)
            for span in layout.spans
        ]
        if layout.scattered:
            parts.append(layout.scattered.attend(query, sources[0], sources[1], scale))
        outputs, sums = (torch.cat(results, dim=1).float() for results in zip(*parts, strict=True))
        rows = layout.rows
        most = sums.new_full(query.shape[:3], float("-inf"))
        most.scatter_reduce_(1, rows[:, None].expand_as(sums), sums, "amax")
        shares = (sums - most[:, rows]).exp_()
        total = torch.zeros_like(most).index_add_(1, rows, shares)
        outputs.mul_(shares.div_(total[:, rows]).unsqueeze(-1))
        output = outputs.new_zeros(query.shape).index_add_(1, rows, outputs)
        output = output.transpose(0, 1).flatten(1, 2).to(query.dtype)
        ctx.layout, ctx.scale = layout, scale
        ctx.save_for_backward(query, output, total.log_().add_(most), *sources)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate span by span.

        From the merged output and log-sum-exp, the kernel finds each exact share.
        """
        query, output, sums, *sources = ctx.saved_tensors
        gradient, output = _by_key_head(gradient, len(query)), _by_key_head(output, len(query))
        at_query, *at_sources = (torch.zeros_like(s, dtype=torch.float32) for s in (query, *sources))
        for span in ctx.layout.spans:
            inputs = span.queries(gradient), span.queries(query), *_read(span, sources)
            merged = span.queries(output), span.queries(sums)
            at_rows, *at_keys = attention_kernel.backward(*inputs, *merged, span.causal, ctx.scale)
            span.queries(at_query).add_(at_rows)
            for total, part in zip(_read(span, at_sources), at_keys, strict=True):
                total.add_(part)
        at_query = at_query.transpose(0, 1).flatten(1, 2).to(query.dtype)
        return None, None, at_query, *(total.transpose(0, 1).to(query.dtype) for total in at_sources)
