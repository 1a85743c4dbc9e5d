"""Taking the detours out of a planner's own success, such as a wrong turn and the way back.

A sampled success often wanders, and imitating it whole would teach the wandering. But a planner that is
taught only straight paths is lost after its first wrong step, so the ways back are worth teaching.
"""

import asyncio
import re
from collections.abc import Iterable

from misstep.algorithms.pruning import ends_alike, replayed, without
from misstep.algorithms.solutions import Solutions
from misstep.rewards.solution import Solution
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import Episode, Step
from misstep.types.plan import Plan, solution_plan
from misstep.types.protocols import Unavailable
from misstep.types.task import Task
from misstep.types.tools import ENDINGS

LONGEST = 3
"""A detour has at most this many calls, once those within it are gone."""


def straightened(solutions: Solutions, solved: Task) -> Task:
    """Return the task with its solution's detours taken out, if the checker passes that too."""
    plan = solution_plan(solved)
    needless = {number for detour in _detours_in(solutions.runner, solved, plan) for number in detour}
    return (needless and solutions.solved_with(solved, without(plan, needless))) or solved


def missteps(solutions: Solutions, success: Episode) -> list[Step]:
    """Return the steps that led a success astray. The last of a detour is the way back, and is not one."""
    steps = [step for step in success.steps if step.ok and step.tool not in ENDINGS]
    detours = _detours_in(solutions.runner, success.task, solutions.plan_of(steps))
    return [steps[number - 1] for detour in detours for number in detour[:-1] or detour]


def _detours_in(runner: RolloutRunner, task: Task, plan: Plan) -> list[list[int]]:
    """Return each detour's step numbers, less those of the detours within it."""
    if not any(call.looks for call in plan):  # It was written whole, so nothing in it was a second thought.
        return []
    try:
        return asyncio.run(_walk(runner, task, plan))
    except Unavailable:
        return []


async def _walk(runner: RolloutRunner, task: Task, plan: Plan) -> list[list[int]]:
    count, left, detours = 2, [call.number for call in plan], []
    while count <= len((replay := await replayed(runner, task, plan)).steps):
        if numbers := await _detour(runner, task, plan, replay, count):
            detours.append(left[count - len(numbers) : count])
            del left[count - len(numbers) : count]
        plan, count = without(plan, numbers), count + 1 - len(numbers)
    return detours


async def _detour(runner: RolloutRunner, task: Task, plan: Plan, replay: Solution, count: int) -> set[int]:
    """Return the step numbers of the shortest detour that ends at step `count`, if there is one."""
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
    known = _words([replay.goal, *(step.result for step in before)])
    echoed = _words(value for step in within for value in step.arguments.values())
    learned = _words(step.result for step in within) - known - echoed
    numbers = {step.number for step in within}
    return any(numbers & {*step.uses} or learned & _words(step.arguments.values()) for step in after)


def _words(values: Iterable[object]) -> set[str]:
    return {word for value in values for word in re.findall(r"\w+", str(value).casefold())}
