"""Choosing where to fork failed attempts of several turns, in the search for a success.

A planner that is sure of a wrong step takes it again in nearly every sample. So a fork must take a step that
no attempt has, and is placed where the planner gave such steps the most probability.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from misstep.agents.spec import RolloutSpec
from misstep.core.keys import keyed_random
from misstep.types.episode import PLANNER, Episode, Outcome, Turn
from misstep.types.messages import content_of

LEAST_UNTRIED = 0.01
"""A redraw is hotter than a first sample, so even a turn that seems certain may come out otherwise."""


@dataclass
class _Point:
    """Attempts that began with the same turns meet at a point."""

    turns: list[Turn]
    reached: float
    """This is the probability of those turns, from the last that made progress."""
    taken: dict[str, float] = field(default_factory=dict)
    """This holds the probability of each turn that was tried next."""

    @property
    def promise(self) -> float:
        return self.reached * max(LEAST_UNTRIED, 1 - sum(self.taken.values()))


def forks_of(tried: Sequence[Episode], count: int, key: str) -> list[RolloutSpec]:
    """Return specs that leave the failures that got furthest, somewhere after their last progress."""
    failed = [e for e in tried if e.success is False and e.attempts and len(e.first_turns) > 1]
    furthest = max((_progress(episode)[0] for episode in failed), default=0)
    points: dict[tuple[str, ...], _Point] = {}
    for episode in failed:
        best, start = _progress(episode)
        turns, reached = episode.first_turns, 1.0
        contents = tuple(content_of(turn.text, turn.message) for turn in turns)
        for index, turn in enumerate(turns if best == furthest else ()):
            if index >= start and turn.role == PLANNER:
                point = points.setdefault(contents[:index], _Point(turns[:index], reached))
                # Where nothing was changed, the words may be the answer.
                chance = math.exp(turn.deciding_logprob if episode.changed else sum(turn.logprobs))
                point.taken.setdefault(contents[index], chance)
                reached *= chance
    if not points:
        return []
    chosen = keyed_random(key).choices([*points.values()], [p.promise for p in points.values()], k=count)
    return [
        RolloutSpec(failed[0].task, f"{key}/{i}", 1.0, point.turns, max_turns=1, avoid=frozenset(point.taken))
        for i, point in enumerate(chosen)
    ]


def _progress(episode: Episode) -> tuple[int, int]:
    """Return the most that steps of progress outnumbered harmful ones, and the turns up to that peak.

    The last turn is never among those, so that there is always one to take again.
    """
    attempt, height, peak = episode.attempts[0], 0, (0, 0)
    for step in episode.steps_of(attempt):
        height += (step.outcome is Outcome.PROGRESS) - (step.outcome is Outcome.HARMFUL)
        if height > peak[0]:
            peak = height, 1 + (step.turn - (attempt.turn or 0) if step.turn else 0)
    return peak[0], min(peak[1], len(episode.first_turns) - 1)
