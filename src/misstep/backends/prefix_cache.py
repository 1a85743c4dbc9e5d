"""Sampling without a tree, for models with recurrent layers.

Such a layer's state cannot be cut back to an earlier token. So a copy of transformers' whole cache is saved
wherever texts part and where each ends, and a new text goes on from the longest that begins it.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from misstep.backends.pieces import shared_length

LEAST_SAVING = 16
"""A copy where texts part has to spare this many tokens."""
MOST_STATES = 256


@dataclass(frozen=True)
class State:
    """This is what the model holds after reading some tokens."""

    cache: Any
    logits: Tensor
    length: int

    @classmethod
    def after(cls, base: Any, tokens: Sequence[int], before: "State | None" = None) -> "State":
        start, cache = (before.length, copy.deepcopy(before.cache)) if before else (0, None)
        ids, end = torch.tensor([tokens], device=base.device), start + len(tokens)
        positions = torch.arange(start, end, device=base.device)[None]
        output = base(ids, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1)
        return cls(output.cache, output.logits[:, -1].float(), end)

    @property
    def nbytes(self) -> int:
        return self.logits.nbytes + sum(holder[name].nbytes for holder, name in _tensors(self.cache))


class PrefixCache:
    def __init__(self, base: Any, capacity: int) -> None:
        """Keep up to `capacity` bytes of states, and drop first those that were used longest ago."""
        self._base, self._capacity = base, capacity
        self._states: dict[tuple[str | None, tuple[int, ...]], State] = {}

    def read(self, adapter: str | None, texts: Sequence[list[int]]) -> tuple[list[State], int]:
        """Return the state after each text, and the number of tokens that had to be computed."""
        states, computed = [], 0
        for text in texts:
            saved = {
                tokens: shared_length(tokens, text) for owner, tokens in self._states if owner == adapter
            }
            known = max(
                (tokens for tokens, shared in saved.items() if shared == len(tokens)), key=len, default=()
            )
            state = self._keep(adapter, known, self._states.pop((adapter, known))) if known else None
            start = len(known)
            computed += len(text) - start
            forks = {*saved.values(), *(shared_length(text, other) for other in texts), len(text)}
            for end in sorted(forks) if self._capacity else [len(text)]:
                if end - start >= (1 if end == len(text) else LEAST_SAVING):
                    state = self._keep(adapter, text[:end], State.after(self._base, text[start:end], state))
                    start = end
            assert state
            states.append(state)
        return states, computed

    def _keep(self, adapter: str | None, tokens: Sequence[int], state: State) -> State:
        self._states[adapter, tuple(tokens)] = state
        excess = sum(kept.nbytes for kept in self._states.values()) - self._capacity
        while excess > 0 or len(self._states) > MOST_STATES:
            excess -= self._states.pop(next(iter(self._states))).nbytes
        return state


class Batch:
    """A batch joins states, with keys padded on the left, and moves them on by a token at a time."""

    def __init__(self, base: Any, states: Sequence[State]) -> None:
        longest = max(states, key=lambda state: state.length)
        self._base, self._cache = base, copy.deepcopy(longest.cache)
        for (holder, name), *rows in zip(
            _tensors(self._cache), *(_tensors(s.cache) for s in states), strict=True
        ):
            size = holder[name].shape[-2]
            parts = (row[name] for row, _ in rows)
            holder[name] = torch.cat(
                [functional.pad(part, (0, 0, size - part.shape[-2], 0)) for part in parts]
            )
        padding = torch.tensor([[longest.length - state.length] for state in states], device=base.device)
        self._mask = (torch.arange(longest.length, device=base.device) >= padding).long()
        self.logits = torch.cat([state.logits for state in states])

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        """Keep only these rows, and give each its next token."""
        if len(rows) < len(self._mask):
            kept = torch.tensor(rows, device=self._base.device)
            self._cache.reorder_cache(kept)
            self._mask = self._mask[kept]
        positions = self._mask.sum(dim=1, keepdim=True)
        self._mask = functional.pad(self._mask, (0, 1), value=1)
        ids = torch.tensor(tokens, device=self._base.device)[:, None]
        output = self._base(
            ids, attention_mask=self._mask, position_ids=positions, cache=self._cache, use_cache=True
        )
        self.logits = output.logits[:, -1].float()


def _tensors(cache: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yield each of a cache's tensors that has a row for each text, as its dict and its key there."""
    for layer in cache.layers:
        fields = vars(layer)
        yield from ((fields, name) for name in ("keys", "values") if fields.get(name) is not None)
        for states in (fields.get("conv_states", {}), fields.get("recurrent_states", {})):
            yield from ((states, index) for index, state in states.items() if state is not None)
