"""The keys and values that sampling keeps between passes."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
