"""Taking the needless calls out of another model's success, so that they are not imitated.

A checker of the end state passes a plan with no look-up at all, so a read goes only on a sign that it led
nowhere. A change goes only if the state ends the same without it.
"""

import asyncio
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise

from misstep.algorithms.solutions import Solutions
from misstep.render.grounding import guessed_ids
from misstep.rewards.leaves import ABSENT, changes
from misstep.rewards.solution import Solution
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import Episode, Step, messages_of
from misstep.types.messages import USER, Message
from misstep.types.plan import Plan, renumber, solution_lines
from misstep.types.protocols import Unavailable
from misstep.types.routing import words_of
from misstep.types.task import Task


def taught_from(solutions: Solutions, task: Task, plan: Plan, doubted: Collection[int] = ()) -> Task | None:
    """Return the task with the leanest form of the plan that succeeds. `doubted` steps are a failure's."""
    runner = solutions.runner
    try:
        replay = asyncio.run(replayed(runner, task, plan))
        lean = asyncio.run(pruned(runner, task, plan, doubted))
    except Unavailable:
        return None
    # Where the work is the change, its words may tell of a call that is gone.
    quiet = task.model_copy(update={"reply": ""}) if replay.effects else task
    tries = [(quiet, lean), (task, lean)] if 0 < len(lean) < len(plan) else []
    # Where no tool is marked, any call may be a look-up.
    has_marks = any(tool.read_only for tool in runner.environments.studied.values())
    forms = ((own, calls if has_marks else solutions.paced(calls)) for own, calls in [*tries, (task, plan)])
    return next(filter(None, (solutions.solved_with(*form) for form in forms)), None)


async def pruned(runner: RolloutRunner, task: Task, plan: Plan, doubted: Collection[int] = ()) -> Plan:
    replay, shown = await replayed(runner, task, plan), Episode(task=task)
    shown.begin(task.system or runner.config.system, [*task.messages, *_earlier(task)])
    shown.messages += messages_of(replay.steps)
    tools, reads = runner.environments.studied.values(), (step for step in replay.steps if step.read_only)
    guesses = {step.number for step in reads if guessed_ids(shown, [step], tools)}
    repeats = _repeats(replay)
    used = {repeats.get(number, number) for step in replay.steps for number in step.uses}
    void: set[int] = set()
    for numbers in _overwritten(replay) if runner.environments.is_rebuilt else ():
        if not numbers & used and ends_alike(
            replay, await replayed(runner, task, without(plan, void | numbers)), void | numbers
        ):
            void |= numbers
    needless = guesses | _dead_ends(replay, doubted) | _second_looks(replay, void)
    same = [call.with_references(lambda to: replace(to, step=repeats.get(to.step, to.step))) for call in plan]
    return without(same, needless - used | void | repeats.keys())


async def replayed(runner: RolloutRunner, task: Task, plan: Plan) -> Solution:
    replay = await runner.solution(task.model_copy(update={"solution": solution_lines(plan)}))
    assert replay
    return replay


def without(plan: Plan, numbers: Collection[int]) -> Plan:
    return renumber((call for call in plan if call.number not in numbers), 1)


def _earlier(task: Task) -> list[Message]:
    return [message for turn in task.history for message in [Message(USER, turn.goal), *turn.messages]]


def _repeats(replay: Solution) -> dict[int, int]:
    """Map each read that only found what an earlier one had, with no change between them, to that one."""
    firsts: dict[str, Step] = {}
    repeats = {}
    for step in replay.steps:
        if not step.read_only:
            firsts.clear()
        elif (first := firsts.setdefault(step.action, step)) is not step and first.result == step.result:
            repeats[step.number] = first.number
    return repeats


def _dead_ends(replay: Solution, doubted: Collection[int]) -> set[int]:
    """Return the reads that were made again in another way, having found nothing or being doubted."""
    return {
        step.number
        for place, step in enumerate(replay.steps)
        if step.read_only and (later := [s for s in replay.steps[place + 1 :] if s.tool == step.tool])
        if (step.number in doubted and later[-1].number not in doubted)
        or _is_retry(step, later[0], replay.goal)
    }


def _second_looks(replay: Solution, void: Collection[int]) -> set[int]:
    """Return the reads after the last change that were made before it too, and so only check on it."""
    last = max({step.number for step in replay.steps if not step.read_only} - {*void}, default=0)
    earlier = {step.action for step in replay.steps if step.number < last}
    return {step.number for step in replay.steps if step.number > last and step.action in earlier}


def _is_retry(first: Step, second: Step, goal: str) -> bool:
    """Return whether the second read found what the first did not, for the same words of the goal."""
    asked, again = (
        set(words_of(goal)) & set(words_of(str([*s.arguments.values()]))) for s in (first, second)
    )
    return not _has_data(first) and _has_data(second) and (not asked or bool(asked & again))


def _has_data(step: Step) -> bool:
    """A tool that gives rows when it finds some often gives a sentence when it does not."""
    return bool(step.result) and isinstance(step.result, list | dict)


def _overwritten(replay: Solution) -> Iterator[set[int]]:
    """Yield each change that a later one wrote over, with that one if it only put things back.

    So is one that changed nothing, and was a repeat or was made again in another way: many tools refuse in a
    plain sentence.
    """
    states = [] if replay.is_blind else replay.states
    written = [changes(before, after) for before, after in pairwise(states)]
    for place, (step, own) in enumerate(zip(replay.steps, written, strict=False)):
        if not (own or step.read_only or _has_data(step)):
            again = (replay.steps[n] for n in range(place + 1, len(written)) if written[n])
            is_repeat = any(replay.steps[n].action == step.action for n in range(place) if written[n])
            if is_repeat or any(
                other.tool == step.tool and _share_an_argument(step, other) for other in again
            ):
                yield {step.number}
        later = (n for n in range(place + 1, len(written)) if own and own.keys() <= written[n].keys())
        if (over := next(later, None)) is not None:
            is_undo = all(states[place].get(path, ABSENT) == value for path, value in written[over].items())
            yield {step.number, replay.steps[over].number} if is_undo else {step.number}


def _share_an_argument(first: Step, second: Step) -> bool:
    """A tool with one argument, such as a command, may look with one call and write with the next."""
    shared = (name for name, value in first.arguments.items() if second.arguments.get(name) == value)
    return len(first.arguments) > 1 and any(shared)


def ends_alike(whole: Solution, part: Solution, dropped: Collection[int]) -> bool:
    """Return whether the other calls gave the same results, and left the same state."""
    kept = [step for step in whole.steps if step.number not in dropped]
    seen, expected = ([(step.status, step.result) for step in steps] for steps in (part.steps, kept))
    return seen == expected and part.states[-1] == whole.states[-1]
