"""The faster or leaner forwards that stand in for a model's own, and the copies of weights that they hold."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from misstep.backends.fused import FusedLayer
from misstep.backends.packed import PackedLinear, UnpackedLinear, frozen_as
from misstep.backends.projection import Projection
from misstep.backends.recompute import CPU_KEPT_TOKENS, Forwards, gates, whole_layers


class StandIns:
    def __init__(self, base: Any, uses_tree: bool, fused: list[nn.Module], checkpointing: bool) -> None:
        self._base, self._uses_tree, self._fused, self._checkpointing = base, uses_tree, fused, checkpointing
        self._is_fp32 = base.dtype == torch.float32
        self._for_sampling = frozen_as(PackedLinear, base) if uses_tree else {}
        unpacked = self._is_fp32 and uses_tree
        self._for_training = frozen_as(UnpackedLinear, base) if unpacked else self._for_sampling
        self._gates = gates(base)
        self._merged: dict[str, dict[nn.Module, PackedLinear]] = {}

    def merges(self, adapter: str | None, sampling: bool) -> bool:
        """Return whether the adapter is merged into the weights. Below fp32, that would round it away."""
        return bool(adapter and sampling and self._for_sampling and self._is_fp32)

    def forwards(self, adapter: str | None, sampling: bool) -> Forwards:
        forwards: Forwards = {**self._for_sampling} if sampling else self._for_training | self._gates
        if adapter and self.merges(adapter, sampling):
            forwards |= self._merge(adapter)
        elif adapter and self._uses_tree:
            adapted = (layer for layer in self._lora_layers() if adapter in layer.lora_A)
            forwards |= {
                layer: partial(_adapted, layer, _lora(layer, adapter, sampling), layer.scaling[adapter])
                for layer in adapted
            }
        if sampling or adapter:  # With neither, hooks are watching the model's own layers.
            projection = partial(_projection, forwards, adapter, sampling)
            forwards |= {layer: FusedLayer(layer, projection) for layer in self._fused}
        if not sampling and (self._checkpointing or self._base.device.type == "cpu"):
            forwards |= whole_layers(self._base, forwards, 0 if self._checkpointing else CPU_KEPT_TOKENS)
        return forwards

    def drop_merged(self) -> None:
        self._merged.clear()
        if self._for_sampling is not self._for_training:
            self._for_sampling = {module: linear.afresh() for module, linear in self._for_sampling.items()}

    def _lora_layers(self) -> list[Any]:
        return [module for module in self._base.modules() if isinstance(module, LoraLayer)]

    def _merge(self, adapter: str) -> dict[nn.Module, PackedLinear]:
        def merged(layer: Any) -> Tensor:
            if adapter not in layer.lora_A:  # Only another adapter is on this layer.
                return layer.base_layer.weight
            down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
            return torch.addmm(layer.base_layer.weight, up, down, alpha=layer.scaling[adapter])

        if adapter not in self._merged:
            if len(self._merged) >= 2:  # Each is a whole copy of the weights, and only two roles run at once.
                del self._merged[next(iter(self._merged))]
            self._merged[adapter] = {
                layer: PackedLinear(partial(merged, layer), layer.base_layer.bias)
                for layer in self._lora_layers()
            }
        return self._merged[adapter]


def _projection(
    forwards: Mapping[nn.Module, Any], adapter: str | None, sampling: bool, layer: Any
) -> Projection:
    if isinstance(forwards.get(layer), PackedLinear):
        return Projection(forwards[layer])
    if adapter not in layer.lora_A:
        return Projection(forwards[layer.base_layer])
    return Projection(forwards[layer.base_layer], _lora(layer, adapter, sampling), layer.scaling[adapter])


def _lora(layer: Any, adapter: str | None, sampling: bool) -> tuple[Tensor, ...]:
    """Return the down and up weights. For sampling they are cast once, and not in each of its many passes."""
    weights = (half[adapter].weight for half in (layer.lora_A, layer.lora_B))
    return tuple(weight.to(layer.base_layer.weight.dtype) if sampling else weight for weight in weights)


def _adapted(layer: Any, lora: tuple[Tensor, ...], scale: float, inputs: Tensor) -> Tensor:
    """Compute a LoRA layer with its update added in place, which saves two passes over the output."""
    rows = inputs.flatten(0, -2)
    down, up = (weight.to(rows.dtype) for weight in lora)
    output = layer.base_layer(rows).addmm_(rows @ down.T, up.T, alpha=scale)
    return output.unflatten(0, inputs.shape[:-1])
