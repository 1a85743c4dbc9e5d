"""Frozen weights in oneDNN's packed layout, which a CPU multiplies faster, most of all for few rows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MOST_PACKED_ROWS = 512
"""With more rows than this, AMX's packed kernel leaves threads idle on a narrow layer."""


def can_pack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class PackedLinear:
    """This stands in for a frozen `nn.Linear`'s forward. Each layout is packed when it is first needed."""

    def __init__(self, weight: Callable[[], Tensor], bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias

    def __call__(self, inputs: Tensor) -> Tensor:
        needs_gradient = torch.is_grad_enabled() and inputs.requires_grad
        return _Multiply.apply(inputs, self) if needs_gradient else self.forward(inputs)

    def afresh(self) -> "PackedLinear":
        """Return a copy with nothing packed."""
        return PackedLinear(self._weight, self._bias)

    def forward(self, inputs: Tensor) -> Tensor:
        if _is_faster_unpacked(inputs):
            return functional.linear(inputs, self._weight(), self._bias)
        return _multiply(inputs, self._packed, self._bias)

    def backward(self, gradient: Tensor) -> Tensor:
        if _is_faster_unpacked(gradient):
            return gradient @ self._weight()
        return _multiply(gradient, self._transposed, None)

    @cached_property
    def _packed(self) -> Tensor:
        return _pack(self._weight())

    @cached_property
    def _transposed(self) -> Tensor:
        return _pack(self._weight().t())


class UnpackedLinear(PackedLinear):
    """This serves fp32 training, where packing would gain a tenth or two and cost two copies of the weights.

    torch's own multiplication is MKL's, which leaves AVX-512 unused on CPUs that are not Intel's.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        return (functional.linear if prefers_mkl() else _multiply)(inputs, self._weight(), self._bias)

    def backward(self, gradient: Tensor) -> Tensor:
        return (functional.linear if prefers_mkl() else _multiply)(gradient, self._weight().t(), None)


def frozen_as(kind: type[PackedLinear], base: nn.Module) -> dict[nn.Module, PackedLinear]:
    return {
        module: kind(partial(getattr, module, "weight"), module.bias)
        for module in base.modules()
        if type(module) is nn.Linear and can_pack(module.weight)
    }


@contextmanager
def standing_in(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Replace each module's forward with the one given for it, within the block."""
    for module, forward in forwards.items():
        module.__dict__["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.__dict__["forward"]


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, linear: PackedLinear) -> Tensor:
        ctx.linear = linear
        return linear.forward(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.linear.backward(gradient), None


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 64)


def _multiply(inputs: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), packed, bias, "none", [], "")


def _is_faster_unpacked(rows: Tensor) -> bool:
    return rows.dtype == torch.bfloat16 and rows.shape[:-1].numel() > MOST_PACKED_ROWS and prefers_mkl()


@cache
def prefers_mkl() -> bool:
    capabilities = torch.cpu.get_capabilities()
    is_intel = any(word in str(capabilities.get("cpu_name")) for word in ("Intel", "Xeon", "Core"))
    return is_intel or bool(capabilities.get("avx2") and not capabilities.get("avx512_f"))
