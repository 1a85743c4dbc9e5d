"""Matching the agent's answer against the expected one."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from misstep.core.values import one_line
from misstep.rewards.leaves import leaves
from misstep.types.answers import is_question
from misstep.types.task import Cannot, Prose

NUMERAL = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:e[-+]?\d{1,2})?(?!\d)")
DOUBT = re.compile(
    r"\b(?:no(?!\. ?\d)|not|never|n?either|n?or|cannot|none|maybe|perhaps|might)\b|n['\u2019]t\b",
    re.IGNORECASE,
)


CLAUSE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])|[\n;]|,\s+(?=and\b|but\b|so\b)")


def same_answer(given: Any, expected: Any, goal: str = "", may_ask: bool = False) -> bool:
    """Compare two answers. Case, spacing and Unicode form do not count, and 1500 matches "1,500.00".

    With `may_ask`, an expected text that ends in `?` is a question for the user, and any wording will do.
    """
    if isinstance(expected, Cannot) or isinstance(given, Cannot) or given is None:
        return isinstance(expected, Cannot) and isinstance(given, Cannot)
    if _is_same(given, expected):
        return True
    if not isinstance(given, Prose) or isinstance(expected, dict):  # Words cannot be held to a dict's keys.
        return False
    if may_ask and isinstance(expected, str) and expected.rstrip().endswith("?"):
        return is_question(given)
    return _states(given, expected, goal)


def _states(reply: str, expected: Any, goal: str) -> bool:
    """Return whether a reply in words gives the value, without denying it, hedging or other numbers."""
    if isinstance(expected, bool):
        return bool(
            re.match(rf"\W*({'yes|true' if expected else 'no|false'})\s*([,.!:]|$)", reply, re.IGNORECASE)
        )
    values = [str(value) for value in leaves(expected).values() if not isinstance(value, type)]
    wanted = set(_numbers(" ".join(values)))
    if not values or (wanted and not set(_numbers(reply)) <= wanted | set(_numbers(goal))):
        return False
    clauses = [clause for clause in CLAUSE_END.split(reply) if any(_holds(clause, v) for v in values)]
    is_negative = DOUBT.search(" ".join(values))
    if not is_negative and any(DOUBT.search(clause) for clause in clauses):
        return False
    claims = " ".join(clause for clause in clauses if not clause.rstrip().endswith("?"))
    return all(_holds(claims, value) for value in values)


def _holds(text: str, value: str) -> bool:
    if NUMERAL.fullmatch(value):
        return set(_numbers(value)) <= set(_numbers(text))
    return bool(re.search(rf"(?<!\w){re.escape(_folded(value).rstrip('.'))}(?!\w)", _folded(text)))


def _numbers(text: str) -> list[float]:
    return [float(numeral.replace(",", "")) for numeral in NUMERAL.findall(text)]


def _is_same(given: Any, expected: Any) -> bool:
    if isinstance(given, dict) and isinstance(expected, dict):
        return given.keys() == expected.keys() and all(_is_same(given[key], expected[key]) for key in given)
    if isinstance(given, list) and isinstance(expected, list):
        return len(given) == len(expected) and all(map(_is_same, given, expected))
    ours, theirs = _number(given), _number(expected)
    if ours is None or theirs is None:
        return _folded(given) == _folded(expected)
    is_rounded = any(isinstance(value, float) and not value.is_integer() for value in (given, expected))
    return ours == theirs or (is_rounded and math.isclose(ours, theirs, rel_tol=1e-12))


def _number(value: Any) -> Decimal | None:
    """Return the number that a value is or spells. With a leading zero, as in `007`, it is a code."""
    if type(value) in (int, float):
        return Decimal(str(value))
    text = value.strip() if isinstance(value, str) else ""
    return (
        Decimal(text.replace(",", "")) if NUMERAL.fullmatch(text) and not re.match(r"-?0\d", text) else None
    )


def _folded(value: Any) -> str:
    return unicodedata.normalize("NFC", one_line(str(value)).casefold())
