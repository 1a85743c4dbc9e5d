"""Tasks with follow-ups, played from start to end on the agent's own earlier work."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from misstep.agents.spec import RolloutSpec, Run
from misstep.rollouts.rates import rate
from misstep.types.episode import Episode
from misstep.types.messages import ASSISTANT, REVIEW, Message, Status
from misstep.types.plan import Call
from misstep.types.settings import Format


def whole_tasks(episodes: Sequence[Episode], run: Run) -> dict[str, Any]:
    """Return the share of conversations with every turn solved. Each ends at its first failure."""
    going = [episode for episode in episodes if episode.task.followups and not episode.task.history]
    ended: list[bool] = []
    while going := [episode for episode in going if episode.is_measured]:
        ended += [bool(e.success) for e in going if not (e.success and e.task.followups)]
        tasks = [
            e.task.next_turn(_calls_made(e), _as_shown(e)) for e in going if e.success and e.task.followups
        ]
        going = run([RolloutSpec(task, f"test/{task.id}", faults="test") for task in tasks]) if tasks else []
    return {"conversations": rate(ended)} if ended else {}


def _calls_made(episode: Episode) -> list[str]:
    """Return the calls that reached a tool, each as a plan of its own so that an error stops no other."""
    return [
        str(Call(0, step.tool, kwargs=step.arguments))
        for step in episode.steps
        if step.status in (Status.OK, Status.UNKNOWN) or (step.status is Status.ERROR and not step.fault)
    ]


def _as_shown(episode: Episode) -> list[Message]:
    """Return a native turn as a client would hold it: without reviews, or the replies that they refused."""
    turn = episode.messages[episode.opening + 1 :] if episode.format is Format.NATIVE else []
    return [
        replace(message, turn=None)
        for message, following in zip_longest(turn, turn[1:])
        if message.role != REVIEW
        and not (message.role == ASSISTANT and following and following.role == REVIEW)
    ]
