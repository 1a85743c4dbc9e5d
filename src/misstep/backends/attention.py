"""Attention over a prefix tree, plugged into transformers' own models through `AttentionInterface`.

Queries are taken in blocks of neighbours, and a block sees only the keys on its members' paths. The
cost therefore grows with the tree's size times its depth, not with the square of its size.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

NAME = "misstep_tree"
BLOCK_SIZES = (1, 4, 16, 64)
GATHER_COST = 8
"""Copying a key into a block costs about as much as attending to it from this many queries."""


class KeyStore:
    """Every layer's keys and values, by tree node, so that a token is computed once across calls."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, layer: int, nodes: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = (
                keys.new_empty(self.capacity, *keys.shape[1:]),
                values.new_empty(self.capacity, *values.shape[1:]),
            )
        all_keys, all_values = self._layers[layer]
        return all_keys.index_copy_(0, nodes, keys), all_values.index_copy_(0, nodes, values)


@dataclass
class Layout:
    """Which keys each query may see. It is built once for a forward pass, and serves every layer."""

    nodes: Tensor
    keys: Tensor
    """[blocks, keys]: the nodes that each block gathers."""
    visible: Tensor
    """[blocks, queries, keys]"""
    store: KeyStore | None
    _bias: Tensor | None = None

    @classmethod
    def of(cls, paths: NDArray[np.int64], device: torch.device, store: KeyStore | None = None) -> "Layout":
        """`paths` has a row for each query, as `Tree.paths` gives them, with relatives next to each other."""
        nodes = paths.max(axis=1)  # A node is numbered after its ancestors.
        size = _block_size(paths)
        padded = np.concatenate([paths, np.repeat(paths[-1:], -len(paths) % size, axis=0)])
        blocks = np.where(padded < 0, padded[:, :1], padded).reshape(-1, size, paths.shape[1])
        gathered = [np.unique(block) for block in blocks]
        width = max(map(len, gathered))
        keys = np.stack([np.pad(own, (0, width - len(own)), mode="edge") for own in gathered])
        visible = np.zeros((len(blocks), size, width), dtype=bool)
        for block, own, seen in zip(blocks, gathered, visible, strict=True):
            np.put_along_axis(seen, np.searchsorted(own, block), True, axis=1)
        nodes_, keys_, visible_ = (torch.from_numpy(array).to(device) for array in (nodes, keys, visible))
        return cls(nodes_, keys_, visible_, store)

    def bias(self, repeats: int, dtype: torch.dtype) -> Tensor:
        if self._bias is None:
            hidden = ~self.visible.repeat_interleave(repeats, dim=1).unsqueeze(1)
            self._bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, float("-inf"))
        return self._bias


def _block_size(paths: NDArray[np.int64]) -> int:
    lengths = (paths >= 0).sum(axis=1)
    unshared = np.concatenate([lengths[:1], ((paths[1:] != paths[:-1]) & (paths[1:] >= 0)).sum(axis=1)])

    def cost(size: int) -> int:
        starts = np.arange(0, len(paths), size)
        widths = np.add.reduceat(unshared, starts) - unshared[starts] + lengths[starts]
        return len(starts) * int(widths.max()) * (GATHER_COST + size)

    return min((min(size, len(paths)) for size in BLOCK_SIZES), key=cost)


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_layout: Layout,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # The whole tree is one row of the batch: [1, heads, tokens, width] becomes [tokens, heads, width].
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if tree_layout.store:
        key, value = tree_layout.store.update(module.layer_idx, tree_layout.nodes, key, value)
    blocks, size, _width = tree_layout.visible.shape
    tokens, heads, width = query.shape
    key_heads = key.shape[1]
    key, value = (
        states.index_select(0, tree_layout.keys.flatten()).unflatten(0, (blocks, -1)).transpose(1, 2)
        for states in (key, value)
    )
    # Heads that share a key head are folded into the queries, so that keys are never repeated.
    query = functional.pad(query, (0, 0, 0, 0, 0, blocks * size - tokens))
    query = query.reshape(blocks, size, key_heads, -1, width).transpose(1, 2).flatten(2, 3)
    bias = tree_layout.bias(heads // key_heads, query.dtype)
    output = functional.scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=scaling)
    output = output.unflatten(2, (size, -1)).transpose(1, 2).reshape(1, blocks * size, heads, -1)
    return output[:, :tokens], None


AttentionInterface.register(NAME, tree_attention)
