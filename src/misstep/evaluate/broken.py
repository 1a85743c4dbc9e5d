"""Failed attempts made on purpose: a solution is broken or meets a fault, and is really executed."""

import asyncio
from dataclasses import dataclass, replace

from misstep.core.episode import Episode
from misstep.core.keys import keyed_random
from misstep.core.plan import render_plan, solution_plan
from misstep.core.protocols import Unavailable
from misstep.core.task import Task
from misstep.core.tools import Tool
from misstep.evaluate.suite import Suite
from misstep.rollouts.breaks import Break, Breaker
from misstep.rollouts.job import scripted

TRIES = 6
"""Breaks to try on a solution before giving up on finding one that fails."""
FAULT_TRIES = 12


@dataclass(frozen=True)
class Broken:
    episode: Episode
    made: Break


def broken_attempt(suite: Suite, breaker: Breaker, task: Task, key: str) -> Broken | None:
    tools = tools_of(suite, task)
    for number in range(TRIES):
        made = breaker.broken(solution_plan(task), tools, keyed_random(key, number))
        if made.plan:
            [episode] = suite.run([scripted(task, render_plan(made.plan))], {})
            if episode.success is False and not episode.excluded:
                return Broken(episode, made)
    return None


def faulted_attempt(suite: Suite, task: Task, key: str) -> Episode | None:
    """The solution, failing through no fault of its own."""
    job = scripted(task, render_plan(solution_plan(task)))
    for number in range(FAULT_TRIES if suite.config.faults.enabled else 0):
        [episode] = suite.run([replace(job, faults=f"{key}/{number}")], {})
        if episode.success is False and not episode.excluded:
            return episode
    return None


def tools_of(suite: Suite, task: Task) -> dict[str, Tool]:
    async def listed() -> dict[str, Tool]:
        async with suite.environments.open(task) as env:
            return env.tools

    try:
        return asyncio.run(listed())
    except Unavailable:  # A failing `reset` costs an example, not the run.
        return {}
