"""Plans that differ from a failed attempt in an argument or two.

A model's mistakes are habits: every run of it ends a range a day late, or takes the wrong row. No recombining
of its attempts mends that. But the value that works is often close by, or one that worked in other tasks.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations
from math import prod
from typing import Any, NamedTuple

from misstep.algorithms.splice import call_of
from misstep.core.values import as_json
from misstep.types.episode import Episode, Step
from misstep.types.plan import Call, Plan, Reference, render_plan, renumber, solution_plan
from misstep.types.task import Task
from misstep.types.tools import ENDINGS, Tool

Usual = dict[tuple[str, str], dict[Any, float]]
"""This maps a tool and a parameter to values, each with its share of the solved tasks that call the tool."""
VALUES = 5
"""This many usual values of a parameter are tried, and as many rows of a result."""
OTHER_ATTEMPT, OTHER_ROW, DROP = 0.3, 0.1, 0.1
NUDGES = {-1: 0.04, 1: 0.04, -2: 0.03, 2: 0.03}
"""These rough chances that an edit is right only put the edits in order."""
SMALL_NUMBER = re.compile(r"(?<!\d)(?!00)\d\d?(?!\d)")
NUDGED_CHARS = 32
"""Numbers are nudged only in a value as short as a date and time."""
PAIRED = 24
"""The likeliest this many edits of an attempt are also tried in pairs."""


class _Edit(NamedTuple):
    chance: float
    steps: frozenset[int]
    name: str = ""
    """With no parameter named, the steps are dropped."""
    value: Any = None


def usual_values(solved: Iterable[Task], tools: Mapping[str, Tool]) -> Usual:
    """Return the values that several solutions pass, though neither their goals nor a result gave them."""
    callers: Counter[str] = Counter()
    counts: dict[tuple[str, str], Counter[Any]] = defaultdict(Counter)
    for task in solved:
        calls = [call for call in solution_plan(task) if call.tool in tools]
        callers.update({call.tool for call in calls})
        passed = (
            (call.tool, name, value)
            for call in calls
            for name, value in _named(call, tools[call.tool].properties).items()
            if _is_own(value, task.goal)
        )
        for tool, name, value in dict.fromkeys(passed):
            counts[tool, name][value] += 1
    return {
        (tool, name): {value: count / callers[tool] for value, count in seen.most_common(VALUES) if count > 1}
        for (tool, name), seen in counts.items()
    }


def reargued_plans(episodes: Sequence[Episode], usual: Usual) -> Iterator[Plan]:
    """Yield the attempts with other arguments in their changes, the likeliest first.

    An argument that the goal states is left alone.
    """
    logs = [[step for step in e.steps if step.ok and step.tool not in ENDINGS] for e in episodes]
    everything = [*chain(*logs)]
    distinct: dict[tuple[str, ...], list[Step]] = {}
    for log in logs:
        distinct.setdefault(tuple(step.action for step in _changes(log)), log)
    tries = []
    for log in distinct.values():
        edits = sorted(_edits(log, everything, usual, episodes[0].task.goal), key=lambda edit: -edit.chance)
        pairs = (pair for pair in combinations(edits[:PAIRED], 2) if not _clash(*pair))
        tries += [(made, log) for made in chain(zip(edits), pairs) if any(edit.name for edit in made)]
    seen = set()
    for made, log in sorted(tries, key=lambda entry: -prod(edit.chance for edit in entry[0])):
        if (text := render_plan(plan := _applied(made, log))) not in seen:
            seen.add(text)
            yield plan


def _edits(log: list[Step], everything: list[Step], usual: Usual, goal: str) -> Iterator[_Edit]:
    results, used = {step.number: step.result for step in log}, {n for step in log for n in step.uses}
    alike: dict[tuple[str, str, str], list[Step]] = defaultdict(list)
    for step in _changes(log):
        if step.number not in used:
            yield _Edit(DROP, frozenset({step.number}))
        for name, value in step.arguments.items():
            if _is_own(value, goal):
                alike[step.tool, name, as_json(value)].append(step)
    for (tool, name, _), steps in alike.items():
        old, written = steps[0].arguments[name], _written(steps[0]).get(name)
        others = (_written(step).get(name) for step in everything if step.tool == tool)
        shares = usual.get((tool, name), {})
        chances = dict.fromkeys(_other_rows(written, results), OTHER_ROW) | dict(_nudged(written))
        chances |= {value: OTHER_ATTEMPT for value in others if _is_plain(value)}
        chances |= {value: share + chances.get(value, 0) for value, share in shares.items()}
        doubt = 1 - shares.get(old, 0) / 2
        numbers = frozenset(step.number for step in steps)
        yield from (_Edit(doubt * p, numbers, name, value) for value, p in chances.items() if value != old)


def _other_rows(written: Any, results: Mapping[int, Any]) -> Iterator[Reference]:
    """Yield the same field of the other rows, for a value that was taken from a list."""
    path = written.path if isinstance(written, Reference) and written.step in results else ()
    for place in [place for place, part in enumerate(path) if isinstance(part, int)][-1:]:
        rows = Reference(written.step, path[:place]).follow(results)
        others = (row for row in range(min(len(rows), VALUES)) if row != path[place])
        yield from (Reference(written.step, (*path[:place], row, *path[place + 1 :])) for row in others)


def _nudged(written: Any) -> Iterator[tuple[Any, float]]:
    """Yield the value with one of its small numbers a little higher or lower."""
    for shift, chance in NUDGES.items():
        if type(written) is int and SMALL_NUMBER.fullmatch(str(written)):
            yield written + shift, chance
        elif isinstance(written, str) and len(written) <= NUDGED_CHARS:
            for number in SMALL_NUMBER.finditer(written):
                if (moved := int(number[0]) + shift) >= 0:
                    head, tail = written[: number.start()], written[number.end() :]
                    yield f"{head}{moved:0{len(number[0])}}{tail}", chance


def _applied(edits: Sequence[_Edit], log: list[Step]) -> Plan:
    plan = []
    for step in log:
        own, call = {e.name: e.value for e in edits if step.number in e.steps}, call_of(step)
        if "" not in own:
            plan.append(replace(call, args=[], kwargs=_written(step) | own) if own else call)
    return renumber(plan, 1)


def _clash(first: _Edit, second: _Edit) -> bool:
    return bool(first.steps & second.steps) and first.name == second.name


def _changes(log: list[Step]) -> list[Step]:
    return [step for step in log if not (step.read_only or step.routine)]


def _written(step: Step) -> dict[str, Any]:
    return _named(call_of(step), step.arguments)


def _named(call: Call, parameters: Iterable[str]) -> dict[str, Any]:
    return dict(zip(parameters, call.args, strict=False)) | call.kwargs


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int | float)


def _is_own(value: Any, goal: str) -> bool:
    """Return whether the caller chose this value, rather than copying it from the goal."""
    return _is_plain(value) and str(value).casefold() not in goal.casefold()
