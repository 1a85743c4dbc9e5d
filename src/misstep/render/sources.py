"""Tracing a call's values back to the goal, for a critic that has no checklist to line up with the log.

A small critic cannot tell that `base=17` should have been 10. So each value is looked up for it, in the goal
and in earlier results. A value that is found nowhere may still be right, so the verdict stays its own.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from misstep.core.values import as_json, shorten
from misstep.types.episode import Step
from misstep.types.reflection import Cause
from misstep.types.tools import ENDINGS

NUMBER = re.compile(r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,2}(?!\d))?")
NAMED = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
SCALES = (1, 0.01, 1e3, 1e6, 1e9)
"""A 5 in a goal may be 5%, 5k, 5 million or 5 billion."""
LISTED, QUOTED_CHARS = 3, 40


def mismatches(goal: str, log: Sequence[Step]) -> list[str]:
    """List the last attempt's values that come from nowhere, and the goal's numbers that it left out."""
    steps = _last_calls(log)
    by_kind = {
        "not in the goal": [stray for step in steps for stray in _strays(step, goal, log)],
        "not used": _unused(goal, steps) if steps else [],
    }
    return [f"{name}: {', '.join(values[:LISTED])}" for name, values in by_kind.items() if values]


def drafts(goal: str, log: Sequence[Step]) -> list[str]:
    """Draft a reflection's fields, with each of the last attempt's calls as an item of the evidence."""
    steps = _last_calls(log)
    doubts = {step.number: _doubt(step, steps, _strays(step, goal, log)) for step in steps}
    wrong = next((number for number, doubt in doubts.items() if doubt), None)
    marks = [f"{step.tool or 'step'}: {'?' if doubts[step.number] else step.number}" for step in steps]
    lines = [f"draft step: {wrong}", f"draft cause: {doubts[wrong]}"] if wrong else []
    return [*lines, f"draft evidence: {'; '.join(marks)}"] if marks else []


def _last_calls(log: Sequence[Step]) -> list[Step]:
    return [step for step in log if step.attempt == log[-1].attempt and step.tool not in ENDINGS]


def _doubt(step: Step, attempt: Sequence[Step], strays: Sequence[str]) -> str:
    if not step.ok:
        return "error"
    if not step.read_only and any(s.number < step.number and s.action == step.action for s in attempt):
        return Cause.REDUNDANT_STEP
    return Cause.WRONG_ARGUMENT if strays else ""


def _strays(step: Step, goal: str, log: Sequence[Step]) -> list[str]:
    results = (value for s in log if s.number < step.number for value in _leaves(s.result))
    known = " ".join([goal, *map(str, results)])
    words, numbers = _words(known), [*_numbers(known)]
    numbers += [float(number) for number, name in enumerate(NAMED) if f" {name} " in words]

    def is_known(value: str | float) -> bool:
        if isinstance(value, str):
            return _words(value) in words or not _words(value).strip()
        return any(_may_be(number, value) for number in numbers)

    return [
        shorten(f"{as_json(name)[1:-1]}={as_json(value)}", QUOTED_CHARS)
        for name, argument in step.arguments.items()
        for value in _leaves(argument)
        if not is_known(value)
    ]


def _unused(goal: str, steps: Sequence[Step]) -> list[str]:
    given = [value for step in steps for value in _leaves(step.arguments)]
    held = [n for value in given for n in (_numbers(value) if isinstance(value, str) else [value])]
    left = (
        written
        for written in NUMBER.findall(goal)
        if not any(_may_be(number, value) for number in _numbers(written) for value in held)
    )
    return [shorten(written, QUOTED_CHARS) for written in dict.fromkeys(left)]


def _may_be(written: float, value: float) -> bool:
    return abs(value) < 1e300 and any(math.isclose(written * scale, abs(value)) for scale in SCALES)


def _numbers(text: str) -> Iterator[float]:
    """Yield the numbers in the text. `200,300` may be one number or two."""
    for written in NUMBER.findall(text):
        yield from map(float, {written.replace(",", ""), *written.split(",")})


def _words(text: str) -> str:
    """Join the text's words, with a space at each end, so that only whole words match."""
    return " ".join(["", *re.findall(r"[^\W_]+", text.casefold()), ""])


def _leaves(value: Any) -> Iterator[str | float]:
    """Yield a value's strings and numbers. Booleans and nulls are left out, as a goal never spells them."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield value
