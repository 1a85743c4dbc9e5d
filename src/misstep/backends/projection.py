"""A frozen linear layer with its LoRA update, forward and back, outside autograd."""

from dataclasses import dataclass

from torch import Tensor

from misstep.backends.packed import PackedLinear


@dataclass(frozen=True)
class Projection:
    frozen: PackedLinear
    lora: tuple[Tensor, ...] = ()
    """These are the down and up weights, absent if the adapter is merged in or is not on this layer."""
    scale: float = 1.0

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the narrow state between LoRA's halves, which `backward` needs."""
        output = self.frozen.forward(inputs)
        if not self.lora:
            return output, inputs[:, :0]
        down, up = (weight.to(inputs.dtype) for weight in self.lora)
        narrow = inputs @ down.T
        return output.addmm_(narrow, up.T, alpha=self.scale), narrow

    def backward(self, gradient: Tensor, inputs: Tensor, narrow: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the gradients of the inputs and of `lora`."""
        back = self.frozen.backward(gradient)
        if not self.lora:
            return back, []
        down, up = (weight.to(inputs.dtype) for weight in self.lora)
        through = (gradient @ up).mul_(self.scale)
        return back.addmm_(through, down), [through.T @ inputs, gradient.T @ (narrow * self.scale)]
