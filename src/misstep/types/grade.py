"""How well a task stands solved at one moment of an episode."""

from dataclasses import dataclass

GOAL, ANSWERED, DECLINED, NOTHING_ELSE = "goal", "answer", "decline", "no other change"
"""misstep names these milestones itself."""


@dataclass(frozen=True)
class Grade:
    score: float
    """The score runs from 0 to 1. A pass is 1 and a fail 0."""
    success: bool
    milestones: dict[str, bool]
    state: str
    """This is a hash of the environment's state."""
