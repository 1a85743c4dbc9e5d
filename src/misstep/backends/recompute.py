"""Working activations out again in the backward pass, instead of keeping them."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from misstep.backends import attention
from misstep.backends.saving import checkpointed, not_keeping

GATED = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP")
CPU_KEPT_TOKENS = 2560
"""A pass on a CPU keeps the activations of this many tokens, so a longer one recomputes its first layers."""
Forwards = dict[nn.Module, Callable[..., Any]]


def whole_layers(base: Any, forwards: Forwards, kept_tokens: int) -> Forwards:
    """Wrap each decoder layer's forward, so that it keeps only its input when a pass has too many tokens.

    transformers' own switch works only in training mode, which would turn dropout on, and would run the layer
    again after tree attention has been switched off.
    """
    layers = [m for m in base.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]
    return {
        layer: partial(
            _recomputing,
            forwards.get(layer) or partial(type(layer).forward, layer),
            base.config.get_text_config(),
            kept_tokens * len(layers) // (len(layers) - index),
        )
        for index, layer in enumerate(layers)
    }


def gates(base: Any) -> Forwards:
    """Return stand-ins that recompute a gate's two products, which are a quarter of all activations."""
    return {module: partial(_gated, module) for module in base.modules() if type(module).__name__ in GATED}


def _gated(mlp: Any, inputs: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(inputs), mlp.up_proj(inputs)
    opened = mlp.act_fn(gate)
    with not_keeping((opened, lambda: mlp.act_fn(gate))):
        product = opened * up
    with not_keeping((product, lambda: mlp.act_fn(gate) * up)):
        return mlp.down_proj(product)


def _recomputing(
    forward: Callable[..., Any], config: Any, most_tokens: int, hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    def run(*inputs: Any) -> Any:
        with attention.switched_on(config) if "tree_layout" in kwargs else nullcontext():
            return forward(*inputs, **kwargs)

    if torch.is_grad_enabled() and hidden.shape[:-1].numel() > most_tokens:
        return checkpointed(run, hidden, *args)
    return forward(hidden, *args, **kwargs)
