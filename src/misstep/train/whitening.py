"""Evening out the directions of each adapted layer's input.

A few directions carry most of every token's activations. A plain gradient step moves mostly along those,
which changes the output for all inputs alike and is slow to learn what tells one goal from another.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from misstep.backends.model import Model
from misstep.backends.pieces import split_by_size

TOKENS = 1536
DIRECTIONS = 128
DAMPING = 2.0
"""Directions with less than this many times the mean variance are left much as they are."""


@dataclass(frozen=True)
class Whitener:
    """A whitener multiplies rows by the inverse square root of a damped covariance, kept at low rank."""

    directions: Tensor
    shrink: Tensor
    gain: float
    """The gain keeps the inputs' total variance, and with it the meaning of a learning rate."""

    @classmethod
    def of(cls, inputs: Tensor) -> "Whitener":
        # By length alike, since the first token's activations are hundreds of times the others'.
        rows = functional.normalize(inputs.flatten(0, -2).float(), dim=1)
        _, values, directions = torch.svd_lowrank(rows, q=min(DIRECTIONS, *rows.shape), niter=1)
        variances, damping = values**2 / len(rows), DAMPING / rows.shape[1]
        kept = damping / (variances + damping)
        return cls(directions.cpu(), 1 - kept.sqrt().cpu(), float(1 - (variances * (1 - kept)).sum()) ** -0.5)

    def to(self, device: torch.device) -> "Whitener":
        return Whitener(self.directions.to(device), self.shrink.to(device), self.gain)

    def __call__(self, rows: Tensor) -> Tensor:
        return self.gain * (rows - (rows @ self.directions * self.shrink) @ self.directions.T)


@torch.no_grad()
def whiteners(model: Model, adapter: str, texts: Sequence[list[int]]) -> list[Whitener]:
    """Fit a whitener to each adapted layer's inputs, as the bare base model reads some typical texts."""
    if not texts:
        return []
    by_layer: dict[nn.Module, Whitener] = {}
    last: list[Tensor] = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # Queries, keys and values read one tensor, as do the two halves of a gate.
        same = last and last[0] is inputs[0]
        by_layer[layer] = next(reversed(by_layer.values())) if same else Whitener.of(inputs[0])
        last[:] = inputs[:1]

    layers = model.layers(adapter)
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    try:
        with model.using(None), torch.random.fork_rng():
            torch.manual_seed(0)
            model.read([texts[index] for index in split_by_size(texts, TOKENS)[0]])
    finally:
        for hook in hooks:
            hook.remove()
    return [by_layer[layer] for layer in layers]
