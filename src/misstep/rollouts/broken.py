"""Failed attempts made on purpose: a solution is broken or meets a fault, and is really executed."""

import asyncio
from dataclasses import dataclass, replace

from misstep.agents.spec import scripted
from misstep.core.keys import keyed_random
from misstep.rollouts.breaks import Break, Breaker
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import Episode
from misstep.types.plan import render_plan, solution_plan
from misstep.types.protocols import Unavailable
from misstep.types.task import Task
from misstep.types.tools import Tool

TRIES = 6
"""This many breaks are tried on a solution before giving up on finding one that fails."""
FAULT_TRIES = 12


@dataclass(frozen=True)
class Broken:
    episode: Episode
    made: Break


def broken_attempt(runner: RolloutRunner, breaker: Breaker, task: Task, key: str) -> Broken | None:
    if not runner.environments.is_rebuilt:  # A wrong call would be made for real.
        return None
    tools = tools_of(runner, task)
    for number in range(TRIES if solution_plan(task) else 0):
        made = breaker.broken(solution_plan(task), tools, keyed_random(key, number))
        if made.plan:
            [episode] = runner.run([scripted(task, render_plan(made.plan))], {})
            if episode.success is False and not episode.excluded:
                return Broken(episode, made)
    return None


def faulted_attempt(runner: RolloutRunner, task: Task, key: str) -> Episode | None:
    """Return an episode in which an injected fault makes the solution fail, if one is found."""
    spec = scripted(task, render_plan(solution_plan(task)))
    for number in range(FAULT_TRIES if runner.config.faults.enabled else 0):
        [episode] = runner.run([replace(spec, faults=f"{key}/{number}")], {})
        if episode.success is False and not episode.excluded:
            return episode
    return None


def tools_of(runner: RolloutRunner, task: Task) -> dict[str, Tool]:
    async def listed() -> dict[str, Tool]:
        async with runner.environments.open(task) as env:
            return env.tools

    try:
        return asyncio.run(listed())
    except Unavailable:  # A failing `reset` costs an example, not the run.
        return {}
