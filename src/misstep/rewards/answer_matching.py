"""Matching the agent's answer against the expected one."""

import re
from typing import Any

from misstep.core.values import one_line
from misstep.rewards.solution import leaves
from misstep.types.answers import is_question
from misstep.types.task import Cannot, Prose

NUMERAL = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?!\w)")
DOUBT = re.compile(
    r"\b(?:no|not|never|n?either|n?or|cannot|none|maybe|perhaps|might)\b|n['\u2019]t\b", re.IGNORECASE
)


def same_answer(given: Any, expected: Any, goal: str = "") -> bool:
    """Compare two answers. Text matches whatever its case and spacing, and 3 matches 3.0 and "3"."""
    if isinstance(expected, Cannot) or isinstance(given, Cannot) or given is None:
        return isinstance(expected, Cannot) and isinstance(given, Cannot)
    if given == expected or _folded(given) == _folded(expected):
        return True
    if isinstance(expected, str) and expected.rstrip().endswith("?"):  # Any wording of a question will do.
        return is_question(given)
    return isinstance(given, Prose) and _states(given, expected, goal)


def _states(reply: str, expected: Any, goal: str) -> bool:
    """Return whether a reply in words gives the value, without denying it, hedging or other numbers."""
    if isinstance(expected, bool):
        return bool(re.match(r"\W*(yes|true)\b" if expected else r"\W*(no|false)\b", reply, re.IGNORECASE))
    values = [str(value) for value in leaves(expected).values() if not isinstance(value, type)]
    wanted = set(_numbers(" ".join(values)))
    if not values or (wanted and not set(_numbers(reply)) <= wanted | set(_numbers(goal))):
        return False
    sentences = re.split(r"(?<=[.!?])\s+(?=[A-Z])|\n", reply)
    claims = " ".join(
        sentence
        for sentence in sentences
        if not sentence.rstrip().endswith("?")
        if DOUBT.search(" ".join(values)) or not DOUBT.search(sentence)
    )
    return all(_holds(claims, value) for value in values)


def _holds(text: str, value: str) -> bool:
    if NUMERAL.fullmatch(value):
        return set(_numbers(value)) <= set(_numbers(text))
    return bool(re.search(rf"(?<!\w){re.escape(_folded(value).rstrip('.'))}(?!\w)", _folded(text)))


def _numbers(text: str) -> list[float]:
    return [float(numeral.replace(",", "")) for numeral in NUMERAL.findall(text)]


def _folded(value: Any) -> str:
    return one_line(str(value)).casefold()
