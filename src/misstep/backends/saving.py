"""Telling autograd to make a tensor again in the backward pass, instead of keeping it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Remake = Callable[[], Tensor]
_in_checkpoint = ContextVar("in_checkpoint", default=False)


def checkpointed(forward: Callable[..., Any], *inputs: Any) -> Any:
    """Run `forward` and keep only its inputs. The backward pass runs it again."""

    def run(*inputs: Any) -> Any:
        token = _in_checkpoint.set(True)
        try:
            return forward(*inputs)
        finally:
            _in_checkpoint.reset(token)

    return checkpoint(run, *inputs, use_reentrant=False)


def not_keeping(*recipes: tuple[Tensor, Remake]) -> AbstractContextManager[None]:
    """Remake each tensor, or any view of it, that the block would save. A checkpoint saves nothing anyway."""
    if not torch.is_grad_enabled() or _in_checkpoint.get():
        return nullcontext()
    remakes = {tensor.untyped_storage().data_ptr(): remake for tensor, remake in recipes}

    def pack(saved: Tensor) -> Remake:
        if remake := remakes.get(saved.untyped_storage().data_ptr()):
            view = saved.shape, saved.stride(), saved.storage_offset()
            return lambda: remake().as_strided(*view)
        return saved.detach().detach

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda remake: remake())
