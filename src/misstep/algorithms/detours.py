"""Taking the detours out of a planner's own success, such as a wrong turn and the way back.

A sampled success often wanders, and imitating it whole would teach the wandering.
"""

import asyncio
from collections.abc import Sequence

from misstep.algorithms.pruning import ends_alike, replayed, without
from misstep.algorithms.solutions import Solutions
from misstep.rewards.solution import Solution
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import Step
from misstep.types.plan import Plan, solution_plan
from misstep.types.protocols import Unavailable
from misstep.types.routing import words_of
from misstep.types.task import Task

LONGEST = 3
"""A detour has at most this many calls, once those within it are gone."""


def straightened(solutions: Solutions, solved: Task) -> Task:
    """Return the task with its solution's detours taken out, if the checker passes that too."""
    plan = solution_plan(solved)
    if not any(call.looks for call in plan):  # It was written whole, so nothing in it was a second thought.
        return solved
    try:
        direct = asyncio.run(_direct(solutions.runner, solved, plan))
    except Unavailable:
        return solved
    return (len(direct) < len(plan) and solutions.solved_with(solved, direct)) or solved


async def _direct(runner: RolloutRunner, task: Task, plan: Plan) -> Plan:
    count = 2
    while count <= len((replay := await replayed(runner, task, plan)).steps):
        numbers = await _detour(runner, task, plan, replay, count)
        plan, count = without(plan, numbers), count + 1 - len(numbers)
    return plan


async def _detour(runner: RolloutRunner, task: Task, plan: Plan, replay: Solution, count: int) -> set[int]:
    """Return the fewest of the first `count` calls' last ones that only led back to something seen before."""
    *earlier, last = replay.steps[:count]
    alike = [step for step in earlier if step.result == last.result]
    if not (alike or (isinstance(last.result, str) and last.result in replay.goal)):
        return set()
    for start in range(count - 1, max(0, count - LONGEST) - 1, -1):
        numbers = {step.number for step in replay.steps[start:count]}
        if _is_drawn_on(replay, start, count):
            break
        if ends_alike(replay, await replayed(runner, task, without(plan, numbers)), numbers):
            # A call that can go alone undid nothing. It is a look, and a checker need not miss those.
            is_look = len(numbers) == 1 and all(step.action != last.action for step in alike)
            return set() if is_look else numbers
    return set()


def _is_drawn_on(replay: Solution, start: int, end: int) -> bool:
    """Return whether a later call refers to these steps' results, or uses a word that only they showed."""
    before, within, after = replay.steps[:start], replay.steps[start:end], replay.steps[end:]
    learned = _shown(within) - _shown(before) - set(words_of(replay.goal))
    learned -= set(words_of(str([[*step.arguments.values()] for step in within])))  # Results echo those.
    numbers = {step.number for step in within}
    return any(numbers & {*s.uses} or learned & {*words_of(str([*s.arguments.values()]))} for s in after)


def _shown(steps: Sequence[Step]) -> set[str]:
    return set(words_of(" ".join(str(step.result) for step in steps)))
