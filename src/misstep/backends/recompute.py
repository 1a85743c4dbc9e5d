"""Activation checkpointing: a layer keeps only its input, and is run again in the backward pass.

transformers' own switch works only in training mode, which would turn dropout on, and would run the layer
again after tree attention has been switched off.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from misstep.backends import attention


def recomputing(base: Any) -> dict[nn.Module, Callable[..., Any]]:
    """A stand-in for each decoder layer's forward."""
    layers = (module for module in base.modules() if isinstance(module, GradientCheckpointingLayer))
    return {layer: partial(_checkpointed, layer, base.config) for layer in layers}


def _checkpointed(layer: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    def run(*inputs: Any) -> Any:
        with attention.switched_on(config) if "tree_layout" in kwargs else nullcontext():
            return type(layer).forward(layer, *inputs, **kwargs)

    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)
