"""A prefix that several pieces of a batch share, computed once forward and once backward."""

import torch
from torch import Tensor


class Stem:
    """Pieces read detached copies of the stem's results, in which their gradients add up."""

    def __init__(self) -> None:
        self.hidden = torch.empty(0)
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        """This holds each layer's keys and values."""
        self._cuts: list[tuple[Tensor, Tensor]] = []

    def note(self, layer: int, keys: Tensor, values: Tensor) -> None:
        if layer not in self.layers:  # Activation checkpointing runs a layer a second time.
            self.layers[layer] = self.cut(keys), self.cut(values)

    def cut(self, result: Tensor) -> Tensor:
        """Return a copy of `result` at which a piece's backward pass stops."""
        self._cuts.append((result, copy := result.detach().requires_grad_(result.requires_grad)))
        return copy

    def backward(self) -> None:
        """Send the gradients that the pieces left back through the stem."""
        reached = [(result, copy.grad) for result, copy in self._cuts if copy.grad is not None]
        if reached:
            results, gradients = zip(*reached, strict=True)
            torch.autograd.backward(results, gradients)
