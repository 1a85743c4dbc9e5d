"""Checking that an environment starts and answers the same each time. Advantages rest on both."""

import asyncio
from collections.abc import Iterator
from typing import Any

from misstep.core.errors import UserError
from misstep.core.values import as_data, shorten
from misstep.data.tasks import first_few
from misstep.envs.executor import Executor
from misstep.rewards.leaves import ABSENT, is_private, leaves
from misstep.rollouts.isolation import note_real_effects
from misstep.rollouts.runner import RolloutRunner
from misstep.types.plan import solution_plan
from misstep.types.protocols import Unavailable
from misstep.types.task import Task

TASKS = 12


def staleness(runner: RolloutRunner) -> list[str]:
    """Return the first problem on a few tasks, if any. Call it before anything uses the environment.

    State that is seen to leak would spoil every grade, and raises UserError.
    """
    tasks = sorted(first_few(runner.splits.train, None), key=lambda task: not task.solution)[:TASKS]
    try:
        return next(filter(None, (asyncio.run(_problems(runner, task)) for task in tasks)), [])
    except Unavailable:  # The other checks say why.
        return []


async def _problems(runner: RolloutRunner, task: Task) -> list[str]:
    (start, _), (again, _) = [await _play(runner, task, runs=False) for _ in range(2)]
    await note_real_effects(runner, runner.splits.train)
    if not runner.environments.is_rebuilt:  # It is known not to start anew, and the user has allowed that.
        return []
    (_, first), (after, second) = [await _play(runner, task, runs=True) for _ in range(2)]
    name, steady = (
        runner.environments.name,
        "Take times, ids and random numbers from `setup` or a fixed seed.",
    )
    if change := next(_differences(start, again), None):
        return [f"{task.place}: {name} starts differently from run to run: {change}. {steady}"]
    if change := next(_differences(start, after), None):
        raise UserError(
            f"{task.place}: state leaks between resets of {name}: after the solution has run, {change}. Make "
            "it anew in `reset`, and share no class attribute, global or default argument."
        )
    if change := next(_differences(first, second), None):
        return [
            f"{task.place}: the solution goes differently the second time: {change}. Either state leaks "
            f"between resets of {name}, or it differs from run to run. {steady}"
        ]
    return []


async def _play(runner: RolloutRunner, task: Task, runs: bool) -> tuple[Any, Any]:
    """Return how the environment starts, and what the solution sees and leaves."""
    async with runner.environments.open(task) as env:
        start = {"state": await env.state(), "class": await env.inspect(_shared)}
        await (executor := Executor(env)).run(solution_plan(task) if runs else [])
        steps = {f"step {step.number}": step.result if step.ok else step.error for step in executor.log}
        return start, steps | {"state": await env.state()}


def _shared(instance: Any) -> Any:
    return {
        name: as_data(value)
        for base in type(instance).__mro__
        for name, value in vars(base).items()
        if isinstance(value, dict | list | set) and not name.startswith("_")
    }


def _differences(one: Any, other: Any) -> Iterator[str]:
    was, now = leaves(one), leaves(other)
    for path in was | now:
        values = was.get(path, ABSENT), now.get(path, ABSENT)
        # Grading leaves out a private time or scratch folder.
        is_noise = all(isinstance(value, str | float) for value in values) and is_private(path[-1])
        if values[0] != values[1] and not is_noise:
            before, after = map(_said, values)
            yield f"`{'.'.join(map(str, path)).removeprefix('state.')}` was {before}, and then {after}"


def _said(value: Any) -> str:
    if value is ABSENT:
        return "absent"
    return f"a {value.__name__}" if isinstance(value, type) else shorten(repr(value), 60)
