"""Attention over a prefix tree, plugged into transformers' own models through `AttentionInterface`.

Queries are taken in blocks of neighbours, and a block sees only the keys on its members' paths. The
cost therefore grows with the tree's size times its depth, not with the square of its size.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from misstep.backends.flex import TreeMask
from misstep.backends.saving import not_keeping
from misstep.backends.spans import Spans
from misstep.backends.stems import Stem

NAME = "misstep_tree"
BLOCK_SIZES = (1, 4, 8, 16, 32, 64)
GATHER_COST = 8
"""Copying a key into a block costs about as much as attending to it from this many queries."""
CPU_BAND_KEYS, GPU_BAND_KEYS = 2048, 2**17
"""One call gathers this many keys. A CPU wants them to stay in its cache, and a GPU wants few calls."""


class KeyStore:
    """The store holds every layer's keys and values by tree node, so no call recomputes a token."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.is_by_head = False
        """This says whether each head's keys lie end to end, which is how spans read them fastest."""
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, layer: int, nodes: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = self._empty(keys), self._empty(values)
        all_keys, all_values = self._layers[layer]
        return all_keys.index_copy_(0, nodes, keys), all_values.index_copy_(0, nodes, values)

    def rearrange(self, sources: Sequence[int], capacity: int) -> None:
        """Give node `i` the keys that `sources[i]` had, and keep no others."""
        index = torch.tensor(sources, dtype=torch.int64).clamp_(max=self.capacity - 1)
        self.capacity, self.is_by_head = capacity, True

        def moved(states: Tensor) -> Tensor:
            target = self._empty(states)
            for before, after in zip(states.unbind(1), target.unbind(1), strict=True):
                torch.index_select(before, 0, index, out=after[: len(index)])
            return target

        for layer, (keys, values) in self._layers.items():
            self._layers[layer] = moved(keys), moved(values)

    def _empty(self, like: Tensor) -> Tensor:
        _, heads, width = like.shape
        if self.is_by_head:
            return like.new_empty(heads, self.capacity, width).transpose(0, 1)
        return like.new_empty(self.capacity, heads, width)


@dataclass
class Band:
    """A band's blocks see about equally many keys, and are attended to in one call."""

    keys: Tensor
    """These are the nodes that each block gathers, as [blocks, keys]."""
    visible: Tensor
    """The mask has shape [blocks, queries, keys]."""
    _bias: Tensor | None = None

    @classmethod
    def of(cls, blocks: NDArray[np.int64], gathered: list[NDArray[np.int64]], device: torch.device) -> "Band":
        keys = np.zeros((len(blocks), max(map(len, gathered))), dtype=np.int64)
        visible = np.zeros((*blocks.shape[:2], keys.shape[1]), dtype=bool)
        for block, ancestors, row, seen in zip(blocks, gathered, keys, visible, strict=True):
            row[: len(ancestors)], row[len(ancestors) :] = ancestors, ancestors[0]
            np.put_along_axis(seen, np.searchsorted(ancestors, block), True, axis=1)
        return cls(torch.from_numpy(keys).to(device), torch.from_numpy(visible).to(device))

    def gather(self, states: Tensor) -> Tensor:
        """Gather [nodes, heads, width] into [blocks, heads, keys, width]."""
        return states.index_select(0, self.keys.flatten()).unflatten(0, self.keys.shape).transpose(1, 2)

    def bias(self, repeats: int, dtype: torch.dtype) -> Tensor:
        if self._bias is None:
            hidden = ~self.visible.repeat_interleave(repeats, dim=1).unsqueeze(1)
            self._bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, float("-inf"))
        return self._bias


@dataclass
class Layout:
    """This says which keys each query may see.

    It is built once for a forward pass, and serves every layer.
    """

    nodes: Tensor
    queries: Tensor
    """These are the rows of each block, band after band, as [blocks, queries]."""
    places: Tensor
    """This says where each row stands in `queries`."""
    bands: list[Band]
    store: KeyStore | None

    @classmethod
    def of(cls, paths: NDArray[np.int64], device: torch.device, store: KeyStore | None = None) -> "Layout":
        """Lay out one query for each row of `Tree.paths`. Relatives should be next to each other."""
        nodes = paths.max(axis=1)  # A node is numbered after its ancestors.
        size = _block_size(paths)
        queries = np.arange(len(paths) + -len(paths) % size).clip(max=len(paths) - 1).reshape(-1, size)
        blocks = np.where(paths < 0, paths[:, :1], paths)[queries]
        gathered = [np.unique(block) for block in blocks]
        order = np.argsort([-len(ancestors) for ancestors in gathered], kind="stable")
        bands, start, room = [], 0, CPU_BAND_KEYS if device.type == "cpu" else GPU_BAND_KEYS
        while start < len(order):
            members = order[start : start + max(1, room // len(gathered[order[start]]))]
            bands.append(Band.of(blocks[members], [gathered[member] for member in members], device))
            start += len(members)
        _, places = np.unique(queries[order], return_index=True)
        nodes_, queries_, places_ = (torch.from_numpy(a).to(device) for a in (nodes, queries[order], places))
        return cls(nodes_, queries_, places_, bands, store)


@dataclass
class LongLayout:
    """This is the counterpart of `Layout` for long paths."""

    nodes: Tensor
    spans: Spans
    store: KeyStore | None = None
    stems: Sequence[Stem] = ()
    """The stems come before the tree's roots."""
    growing: Stem | None = None
    """This is the stem that the pass computes, which is told each layer's keys and values."""


def _block_size(paths: NDArray[np.int64]) -> int:
    lengths = (paths >= 0).sum(axis=1)
    unshared = np.concatenate([lengths[:1], ((paths[1:] != paths[:-1]) & (paths[1:] >= 0)).sum(axis=1)])

    def cost(size: int) -> int:
        starts = np.arange(0, len(paths), size)
        widths = np.add.reduceat(unshared, starts) - unshared[starts] + lengths[starts]
        return int(widths.sum()) * (GATHER_COST + size)

    return min((min(size, len(paths)) for size in BLOCK_SIZES), key=cost)


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_layout: Layout | LongLayout | TreeMask,
    scaling: float | None = None,
    checkpointed: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if isinstance(tree_layout, TreeMask):
        return tree_layout.attend(query, key, value, scaling), None
    # The whole tree is one row of the batch: [1, heads, tokens, width] becomes [tokens, heads, width].
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    output = attend(query, key, value, tree_layout, module, scaling, checkpointed)
    return output.unsqueeze(0), None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout | LongLayout,
    module: Any,
    scaling: float | None,
    checkpointed: bool = False,
) -> Tensor:
    """Attend to each query's ancestors. The inputs and the output are [tokens, heads, width]."""
    if layout.store:
        key, value = layout.store.update(module.layer_idx, layout.nodes, key, value)
    if isinstance(layout, LongLayout):
        if layout.growing:
            layout.growing.note(module.layer_idx, key, value)
        held = (states for stem in layout.stems for states in stem.layers[module.layer_idx])
        return layout.spans.attend(query, (key, value, *held), scaling)
    (blocks, size), (heads, width), key_heads = layout.queries.shape, query.shape[1:], key.shape[1]
    # Heads that share a key head are folded into the queries, so that keys are never repeated.
    query = query.index_select(0, layout.queries.flatten())
    query = query.reshape(blocks, size, key_heads, -1, width).transpose(1, 2).flatten(2, 3)
    outputs = []
    for band, rows in zip(layout.bands, query.split([len(band.keys) for band in layout.bands]), strict=True):
        keys, values, bias = band.gather(key), band.gather(value), band.bias(heads // key_heads, rows.dtype)
        recipes = (keys, partial(band.gather, key)), (values, partial(band.gather, value))
        with not_keeping(*recipes) if not checkpointed else nullcontext():
            outputs.append(functional.scaled_dot_product_attention(rows, keys, values, bias, scale=scaling))
    output = torch.cat(outputs).unflatten(2, (size, -1)).transpose(1, 2).reshape(blocks * size, heads, -1)
    return output.index_select(0, layout.places)


AttentionInterface.register(NAME, tree_attention)


@contextmanager
def switched_on(config: Any) -> Iterator[None]:
    """Make this config's model attend over the `tree_layout` that it is given, within the block."""
    plain, config._attn_implementation = config._attn_implementation, NAME
    try:
        yield
    finally:
        config._attn_implementation = plain


def logits(base: Any, hidden: Tensor) -> Tensor:
    """Apply the output head. Granite divides its logits, and dividing the head's input is cheaper."""
    scaling = getattr(base.config, "logits_scaling", 1)
    return base.get_output_embeddings()(hidden if scaling == 1 else hidden / scaling)


def decode(
    base: Any, tokens: Sequence[int], depths: Sequence[int], layout: Layout | LongLayout | TreeMask
) -> Tensor:
    """Run the decoder, and return each token's last hidden state."""
    ids, positions = (torch.tensor([row], device=base.device) for row in (tokens, depths))
    with switched_on(base.config):
        output = base.get_decoder()(
            input_ids=ids, position_ids=positions, use_cache=False, tree_layout=layout
        )
    return output.last_hidden_state[0]
