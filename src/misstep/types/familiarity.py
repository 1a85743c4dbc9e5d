"""How like the training goals a goal is. Confidence is no guide on a kind of task that is new."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

from pydantic import BaseModel

from misstep.core.keys import digest

COMMON = 3
"""A pair of words counts if this many goals have it. Rarer pairs are values, such as names."""


class Familiarity(BaseModel):
    phrasings: list[str]
    """Each has a training goal's common pairs of adjacent words, hashed and joined by spaces."""
    least: float = 0.0
    """A goal with less likeness than this is unfamiliar."""

    @classmethod
    def of(cls, taught: Sequence[str], usual: Sequence[str], share: float) -> "Familiarity":
        """Take the `taught` goals, and set the limit so that at most `share` of the `usual` fall below it."""
        pairs = [*map(_pairs, dict.fromkeys(taught))]
        counts = Counter(pair for own in pairs for pair in own)
        common = {" ".join(sorted(pair for pair in own if counts[pair] >= COMMON)) for own in pairs}
        familiarity = cls(phrasings=sorted(common - {""}))
        familiarity.least = sorted(map(familiarity.likeness, usual))[int(share * (len(usual) - 1))]
        return familiarity

    def knows(self, goal: str) -> bool:
        return self.likeness(goal) >= self.least

    def likeness(self, goal: str) -> float:
        """Return the Jaccard similarity to the nearest training goal, over the common pairs."""
        own = _pairs(goal) & self._common
        return max((len(own & other) / len(own | other) for other in self._sets), default=0.0)

    @cached_property
    def _sets(self) -> list[set[str]]:
        return [set(phrasing.split()) for phrasing in self.phrasings]

    @cached_property
    def _common(self) -> set[str]:
        return set().union(*self._sets)


def words_in(goal: str) -> list[str]:
    """Return the goal's words, without numbers, which are seldom seen twice."""
    return re.findall(r"[^\W\d_]+", goal.casefold())


def _pairs(goal: str) -> set[str]:
    return {digest(pair)[:5] for pair in pairwise(["", *words_in(goal), ""])}
