"""Sharing work between the processes that accelerate launched. With one process, all of it is trivial."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from torch import distributed, nn

from misstep.core.errors import UserError
from misstep.train.launch import check_size, prefer_loopback

Item = TypeVar("Item")
PATIENCE = timedelta(hours=2)
"""Ranks wait for each other's tools and for a judge, which can outlast NCCL's ten minutes."""


class Ranks:
    def __init__(self, use_cpu: bool) -> None:
        prefer_loopback()
        state = PartialState(cpu=use_cpu, timeout=PATIENCE)
        self.index: int = state.process_index
        self.size: int = state.num_processes
        check_size(self.size)

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def mine(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's share of the items. Neighbours stay together, as they tend to share a prefix."""
        return items[len(items) * self.index // self.size : len(items) * (self.index + 1) // self.size]

    def gather(self, items: Sequence[Item]) -> list[Item]:
        """Return every rank's items, in rank order."""
        if self.size == 1:
            return list(items)
        parts: list[Any] = [None] * self.size
        distributed.all_gather_object(parts, list(items))
        return [item for part in parts for item in part]

    def on_main(self, function: Callable[[], Item]) -> Item:
        """Run on the main rank only. Every rank gets its result, or its error."""
        outcome: list[Any] = []
        if self.is_main:
            try:
                outcome = [function()]
            except (UserError, OSError) as error:
                outcome = [error]
        [result] = self.gather(outcome)
        if isinstance(result, UserError | OSError):
            raise result
        return result

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Average gradients by hand, since DDP expects every rank to touch an adapter equally often."""
        if self.size == 1:
            return
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        distributed.all_reduce(flat)
        for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter) / self.size
