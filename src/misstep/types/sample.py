"""What a trainer sees of an episode."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    """One completion to train on."""

    prompt: list[int]
    ids: list[int]
    weights: list[float]
    """For each of `ids`: its advantage in RL, or its weight in the warm start."""
    logprobs: Sequence[float] = ()
    """What the sampler gave each of `ids`. Without them the row was not sampled, and its ratio is 1."""

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.ids
