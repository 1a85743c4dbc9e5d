"""Working activations out again in the backward pass, instead of keeping them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from misstep.backends import attention
from misstep.backends.saving import not_keeping

GATED = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP")


def whole_layers(base: Any) -> dict[nn.Module, Callable[..., Any]]:
    """Return a checkpointing stand-in for each decoder layer's forward, which keeps only its input.

    transformers' own switch works only in training mode, which would turn dropout on, and would run the layer
    again after tree attention has been switched off.
    """
    layers = (module for module in base.modules() if isinstance(module, GradientCheckpointingLayer))
    return {layer: partial(_checkpointed, layer, base.config) for layer in layers}


def gates(base: Any) -> dict[nn.Module, Callable[..., Any]]:
    """Return stand-ins that recompute a gate's two products, which are a quarter of all activations."""
    return {module: partial(_gated, module) for module in base.modules() if type(module).__name__ in GATED}


def _gated(mlp: Any, inputs: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(inputs), mlp.up_proj(inputs)
    opened = mlp.act_fn(gate)
    with not_keeping((opened, lambda: mlp.act_fn(gate))):
        product = opened * up
    with not_keeping((product, lambda: mlp.act_fn(gate) * up)):
        return mlp.down_proj(product)


def _checkpointed(layer: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    def run(*inputs: Any) -> Any:
        if "tree_layout" not in kwargs:
            return type(layer).forward(layer, *inputs, **kwargs)
        with attention.switched_on(config):
            return type(layer).forward(layer, *inputs, **kwargs, checkpointed=True)

    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)
