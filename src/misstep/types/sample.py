"""What a trainer sees of an episode."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    """A sample is one completion to train on."""

    prompt: list[int]
    ids: list[int]
    weights: list[float]
    """Each of `ids` has one weight: its advantage in RL, or its SFT weight in the warm start."""
    logprobs: Sequence[float] = ()
    """These are the sampler's log-probabilities of `ids`.

    A row with none was not sampled, and has ratio 1.
    """

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.ids
