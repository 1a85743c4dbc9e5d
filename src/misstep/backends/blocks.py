"""Attention over short paths, over windows and on a GPU, which copies keys to the queries that see them.

Queries are taken in blocks of neighbours, and a block sees only the keys on its members' paths. The
cost therefore grows with the tree's size times its depth, not with the square of its size.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from misstep.backends.attention_kernel import flash
from misstep.backends.saving import not_keeping

BLOCK_SIZES = (1, 4, 8, 16, 32, 64)
GATHER_COST = 8
"""Copying a key into a block costs about as much as attending to it from this many queries."""
CPU_BAND_KEYS, GPU_BAND_KEYS = 2048, 2**17
"""One call gathers this many keys. A CPU wants them to stay in its cache, and a GPU wants few calls."""
Seen = tuple[NDArray[np.int64], NDArray[np.bool_]]
"""These are a block's keys, and which of them each of its queries sees."""


@dataclass
class Band:
    """A band's blocks see about equally many keys, and are attended to in one call."""

    keys: Tensor
    """These are the nodes that each block gathers, as [blocks, keys]."""
    visible: Tensor
    """The mask has shape [blocks, queries, keys]."""
    _bias: Tensor | None = None

    @classmethod
    def of(cls, blocks: list[Seen], device: torch.device) -> "Band":
        """Pad the blocks to the first one's keys."""
        keys = np.zeros((len(blocks), len(blocks[0][0])), dtype=np.int64)
        visible = np.zeros((len(blocks), *blocks[0][1].shape), dtype=bool)
        for (nodes, seen), row, mask in zip(blocks, keys, visible, strict=True):
            row[: len(nodes)], row[len(nodes) :], mask[:, : len(nodes)] = nodes, nodes[0], seen
        return cls(torch.from_numpy(keys).to(device), torch.from_numpy(visible).to(device))

    def gather(self, states: Tensor) -> Tensor:
        """Gather [nodes, heads, width] into [blocks, heads, keys, width]."""
        return states.index_select(0, self.keys.flatten()).unflatten(0, self.keys.shape).transpose(1, 2)

    def bias(self, repeats: int, dtype: torch.dtype) -> Tensor:
        if self._bias is None:
            hidden = ~self.visible.repeat_interleave(repeats, dim=1).unsqueeze(1)
            self._bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, float("-inf"))
        return self._bias


@dataclass(frozen=True)
class Blocks:
    queries: Tensor
    """These are the rows of each block, band after band, as [blocks, queries]."""
    places: Tensor
    """This says where each row stands in `queries`."""
    bands: list[Band]

    @classmethod
    def of(cls, paths: NDArray[np.int64], device: torch.device) -> "Blocks":
        """Lay out one query for each row of `Tree.paths`. Relatives should be next to each other."""
        size = _block_size(paths)
        queries = np.arange(len(paths) + -len(paths) % size).clip(max=len(paths) - 1).reshape(-1, size)
        blocks = [_seen_by(paths[rows]) for rows in queries]
        order = np.argsort([-len(keys) for keys, _ in blocks], kind="stable")
        bands, start, room = [], 0, CPU_BAND_KEYS if device.type == "cpu" else GPU_BAND_KEYS
        while start < len(order):
            members = order[start : start + max(1, room // len(blocks[order[start]][0]))]
            bands.append(Band.of([blocks[member] for member in members], device))
            start += len(members)
        _, places = np.unique(queries[order], return_index=True)
        return cls(torch.from_numpy(queries[order]).to(device), torch.from_numpy(places).to(device), bands)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attend over [tokens, heads, width]."""
        (blocks, size), (heads, width), key_heads = self.queries.shape, query.shape[1:], key.shape[1]
        # Heads that share a key head are folded into the queries, so that keys are never repeated.
        query = query.index_select(0, self.queries.flatten())
        query = query.reshape(blocks, size, key_heads, -1, width).transpose(1, 2).flatten(2, 3)
        outputs = []
        for band, rows in zip(self.bands, query.split([len(band.keys) for band in self.bands]), strict=True):
            keys, values, bias = (
                band.gather(key),
                band.gather(value),
                band.bias(heads // key_heads, rows.dtype),
            )
            with not_keeping((keys, partial(band.gather, key)), (values, partial(band.gather, value))):
                outputs.append(
                    _Bf16Attention.apply(rows, keys, values, bias, scale or width**-0.5)
                    if rows.requires_grad and rows.is_cpu and rows.dtype == torch.bfloat16
                    else functional.scaled_dot_product_attention(rows, keys, values, bias, scale=scale)
                )
        output = torch.cat(outputs).unflatten(2, (size, -1)).transpose(1, 2).reshape(blocks * size, heads, -1)
        return output.index_select(0, self.places)


class _Bf16Attention(torch.autograd.Function):
    """The flash kernel, with a backward pass of plain multiplications, twice as fast on short paths."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
        output, sums = flash(query, key, value, attn_mask=bias, scale=scale)
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, bias, sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, bias, sums = ctx.saved_tensors
        query, key, value, at_output = (states.flatten(0, 1) for states in (*inputs, gradient))
        # Shifted before they are rounded, the scores that matter lie near zero, where bf16 is finest.
        scores = (bias - sums.to(bias.dtype).contiguous().unsqueeze(-1)).flatten(0, 1)
        shares = scores.baddbmm_(query, key.mT, alpha=ctx.scale).softmax(dim=-1)
        at_scores = torch._softmax_backward_data(at_output @ value.mT, shares, -1, shares.dtype)
        parts = (
            (at_scores @ key).mul_(ctx.scale),
            (at_scores.mT @ query).mul_(ctx.scale),
            shares.mT @ at_output,
        )
        return *(part.unflatten(0, gradient.shape[:2]) for part in parts), None, None


def _seen_by(paths: NDArray[np.int64]) -> Seen:
    """Find a block's keys. Only the columns in which its paths differ are sorted."""
    differs = (paths != paths[0]).any(axis=0)
    shared, own = paths[0, ~differs], paths[:, differs]
    others, places = np.unique(own, return_inverse=True)
    keys = np.concatenate([shared, others])
    visible = np.zeros((len(paths), len(keys)), dtype=bool)
    visible[:, : len(shared)] = True
    visible[np.arange(len(paths))[:, None], len(shared) + places.reshape(own.shape)] = True
    return keys[keys >= 0], visible[:, keys >= 0]


def _block_size(paths: NDArray[np.int64]) -> int:
    lengths = (paths >= 0).sum(axis=1)
    unshared = np.concatenate([lengths[:1], ((paths[1:] != paths[:-1]) & (paths[1:] >= 0)).sum(axis=1)])

    def cost(size: int) -> int:
        starts = np.arange(0, len(paths), size)
        widths = np.add.reduceat(unshared, starts) - unshared[starts] + lengths[starts]
        return int(widths.sum()) * (GATHER_COST + size)

    return min((min(size, len(paths)) for size in BLOCK_SIZES), key=cost)
