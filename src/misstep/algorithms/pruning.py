"""Taking the needless calls out of another model's success, so that they are not imitated.

A checker of the end state passes a plan with no look-up at all, so a read goes only on a sign that it led
nowhere. A change goes only if the state ends the same without it.
"""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace

from misstep.algorithms.solutions import Solutions
from misstep.render.grounding import guessed_ids
from misstep.rewards.solution import Solution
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
        replay = asyncio.run(runner.solution(task.model_copy(update={"solution": solution_lines(plan)})))
    except Unavailable:
        return None
    assert replay
    tools = runner.environments.studied.values()
    shown = Episode(task=task)
    shown.begin(task.system or runner.config.system, [*task.messages, *_earlier(task)])
    shown.messages += messages_of(replay.steps)
    reads = (step for step in replay.steps if step.read_only)
    guesses = {step.number for step in reads if guessed_ids(shown, [step], tools)}
    repeats = _repeats(replay)
    used = {repeats.get(number, number) for step in replay.steps for number in step.uses}
    needless = (guesses | _dead_ends(replay, doubted) | _undone(replay)) - used | repeats.keys()
    lean = renumber(
        (
            call.with_references(lambda to: replace(to, step=repeats.get(to.step, to.step)))
            for call in plan
            if call.number not in needless
        ),
        1,
    )
    # Where the work is the change, its words may tell of a call that is gone.
    quiet = task.model_copy(update={"reply": ""}) if replay.effects else task
    tries = [(quiet, lean), (task, lean)] if needless else []
    has_marks = any(tool.read_only for tool in tools)  # Without them, any call may be a look-up.
    forms = ((own, calls if has_marks else solutions.paced(calls)) for own, calls in [*tries, (task, plan)])
    return next(filter(None, (solutions.solved_with(*form) for form in forms)), None)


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


def _is_retry(first: Step, second: Step, goal: str) -> bool:
    """Return whether the second read found what the first did not, for the same words of the goal."""
    asked, again = (
        set(words_of(goal)) & set(words_of(str([*s.arguments.values()]))) for s in (first, second)
    )
    return not _has_data(first) and _has_data(second) and (not asked or bool(asked & again))


def _has_data(step: Step) -> bool:
    """A tool that gives rows when it finds some often gives a sentence when it does not."""
    return bool(step.result) and isinstance(step.result, list | dict)


def _undone(replay: Solution) -> set[int]:
    """Return the changes that the very next one took back, with that one."""
    states: Sequence[object] = replay.states
    pairs = zip(replay.steps, replay.steps[1:], states, states[1:], states[2:], strict=False)
    undone: set[int] = set()
    for change, undo, before, between, after in () if replay.is_blind else pairs:
        if before == after != between and change.number not in undone:
            undone |= {change.number, undo.number}
    return undone
