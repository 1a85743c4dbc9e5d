"""Telling autograd to make a tensor again in the backward pass, instead of keeping it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

Remake = Callable[[], Tensor]


def not_keeping(*recipes: tuple[Tensor, Remake]) -> AbstractContextManager[None]:
    """Remake each tensor, or any view of it, that the block would save. It cannot run in a checkpoint."""
    if not torch.is_grad_enabled():
        return nullcontext()
    remakes = {tensor.untyped_storage().data_ptr(): remake for tensor, remake in recipes}

    def pack(saved: Tensor) -> Remake:
        if remake := remakes.get(saved.untyped_storage().data_ptr()):
            view = saved.shape, saved.stride(), saved.storage_offset()
            return lambda: remake().as_strided(*view)
        return saved.detach().detach

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda remake: remake())
