"""What to run. To fork or resume an episode, its recorded turns are given as a script."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from misstep.types.calibration import UNCALIBRATED, Calibration
from misstep.types.episode import CRITIC, PLANNER, Episode, Turn
from misstep.types.reflection import Reflection
from misstep.types.routing import Routing
from misstep.types.settings import Format, ReviewTime
from misstep.types.task import Task


@dataclass(frozen=True)
class RolloutSpec:
    """A spec describes one episode to run."""

    task: Task
    key: str = ""
    """The key names the episode and decides its samples."""
    temperature: float = 0.0
    script: Sequence[Turn] = ()
    """These turns are replayed before any model is asked."""
    max_turns: int | None = None
    """The rollout pauses past this many turns, scripted ones included. An attempt's turns count as one."""
    avoid: frozenset[str] = frozenset()
    """The first turn after the script is drawn again until its `content_of` is none of these."""
    begun: Episode | None = None
    """Its calls towards the goal were made already, by any agent. The script comes after them."""
    checklist: Turn | None = None
    """This is the recorded checklist that goes with the script."""
    asides: Sequence[Turn] = ()
    is_split: bool = False
    """The script went milestone by milestone."""
    lessons: Sequence[str] | None = None
    hint: Reflection | None = None
    """The hint is advice for the first plan. Only training gives any."""
    faults: str = ""
    """This key decides where the config's faults strike. It is empty for none."""
    strategy: str = ""
    """This strategy takes the place of the config's."""
    review: ReviewTime | None = None
    """This takes the place of `agent.review`."""
    format: Format | None = None
    """The script was recorded in this format, which takes the place of the config's."""
    calibration: Calibration = UNCALIBRATED
    routing: Routing | None = None
    """Without routing, the goal stays with the small model."""
    route: str = ""
    """This route takes the place of the router's choice."""

    @property
    def is_whole(self) -> bool:
        """Return whether the rollout runs to its end, as in production. Training stops after a few turns."""
        return self.max_turns is None

    @classmethod
    def after(cls, episode: Episode, **changes: Any) -> "RolloutSpec":
        """Return a spec that replays the episode, with the same faults, and goes on from there."""
        replay = cls(
            episode.task,
            episode.id,
            script=episode.turns,
            checklist=episode.checklist,
            asides=episode.asides,
            is_split=any(attempt.milestone for attempt in episode.attempts),
            lessons=episode.lessons,
            route=episode.route,
            faults=episode.faults,
            strategy=episode.strategy,
            format=episode.format,
        )
        return replace(replay, **changes)


Run = Callable[[Sequence[RolloutSpec]], list[Episode]]


def scripted(task: Task, *texts: str, roles: Sequence[str] = (PLANNER, CRITIC)) -> RolloutSpec:
    """Return a spec in which the roles say these texts in turn, and no model is asked."""
    script = [Turn(role=role, text=text) for role, text in zip(cycle(roles), texts)]
    return RolloutSpec(task, script=script, max_turns=len(script))
