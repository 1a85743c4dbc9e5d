"""The reflection format: one field to a line, evidence first.

    evidence: add mug: 3; ship to Rome: missing
    verdict: failed
    step: 4
    cause: wrong_argument
    next: replan
    advice: ship to Rome, undo ship Oslo

A solved attempt needs only `evidence`, `verdict` and `next`.
"""

import re
from enum import StrEnum
from operator import not_
from typing import TypeVar

from pydantic import BaseModel, Field

from misstep.core.values import one_line

FIELDS = ("evidence", "verdict", "step", "cause", "next", "advice")
FIELD = re.compile(rf"\s*({'|'.join(FIELDS)})\s*:\s*(.*?)\s*", re.IGNORECASE | re.DOTALL)
Choice = TypeVar("Choice", bound=StrEnum)


class Verdict(StrEnum):
    SOLVED = "solved"
    FAILED = "failed"


class Cause(StrEnum):
    WRONG_TOOL = "wrong_tool"
    WRONG_ARGUMENT = "wrong_argument"
    MISSING_STEP = "missing_step"
    WRONG_ORDER = "wrong_order"
    REDUNDANT_STEP = "redundant_step"
    TRANSIENT = "transient"
    IMPOSSIBLE = "impossible"


class Next(StrEnum):
    FINISH = "finish"
    RETRY = "retry"
    REPLAN = "replan"
    ESCALATE = "escalate"
    GIVE_UP = "give_up"


_ITEM = r"[^\x00-\x20:;][^\x00-\x1f:;]{0,47}"
_ENTRY = rf"{_ITEM}: ([1-9][0-9]?|missing)"
FEWEST_ITEMS, MOST_ITEMS = 4, 32


def checklist_pattern(items: int) -> str:
    return rf"{_ITEM}(; {_ITEM}){_more(items)}"


def reflection_pattern(items: int) -> str:
    """Return a pattern for reflections of up to so many items, so that a rambling model reaches a verdict."""
    return (
        rf"evidence: {_ENTRY}(; {_ENTRY}){_more(items)}\nverdict: (solved\nnext: finish|failed"
        rf"\nstep: ([1-9][0-9]?|none)\ncause: ({'|'.join(Cause)})\nnext: (retry|replan|escalate|give_up)"
        r"\nadvice: [^\x00-\x20][^\x00-\x1f]{0,119})"
    )


def _more(items: int) -> str:
    return f"{{0,{min(max(items, FEWEST_ITEMS), MOST_ITEMS) - 1}}}"


class Evidence(BaseModel):
    item: str
    step: int | None
    """This is the step that met the item, or None when it is missing."""

    @property
    def label(self) -> str:
        return one_line(self.item).replace(";", ",")

    def __str__(self) -> str:
        return f"{self.label}: {self.step or 'missing'}"


class Reflection(BaseModel):
    evidence: list[Evidence] = []
    verdict: Verdict | None = None
    step: int | None = None
    cause: Cause | None = None
    next: Next = Next.REPLAN
    advice: str = ""
    confidence: float | None = None
    """This is the probability that the critic gave its verdict."""
    problem: str = ""
    """This says how the text broke the format."""
    overruled: bool = Field(default=False, exclude_if=not_)
    """The critic wrote the other verdict, and the weighing found this one likelier."""

    @property
    def is_solved(self) -> bool:
        return self.verdict is Verdict.SOLVED

    @property
    def score(self) -> float:
        """Return the critic's probability that the task is solved."""
        confidence = 1.0 if self.confidence is None else self.confidence
        return confidence if self.is_solved else 1 - confidence

    @property
    def feedback(self) -> str:
        return self.advice

    def __str__(self) -> str:
        fields: dict[str, object] = {"evidence": "; ".join(map(str, self.evidence)), "verdict": self.verdict}
        if not self.is_solved:
            fields |= {"step": self.step or "none", "cause": self.cause}
        fields |= {"next": self.next, "advice": self.advice or None}
        return "\n".join(f"{name}: {value}" for name, value in fields.items() if value is not None)


def field_spans(text: str) -> dict[str, tuple[int, int]]:
    """Return where each field's value lies in `text`, up to the first line that is not a new field."""
    spans: dict[str, tuple[int, int]] = {}
    for line in re.finditer(r"[^\n]*\S[^\n]*", text):
        match = FIELD.fullmatch(line[0])
        if not match or match[1].lower() in spans:
            break
        spans[match[1].lower()] = (line.start() + match.start(2), line.start() + match.end(2))
    return spans


def parse_reflection(text: str) -> Reflection:
    """Parse whatever can be read of a reflection. One with no readable verdict never counts as solved."""
    values = {name: text[start:end] for name, (start, end) in field_spans(text).items()}
    verdict = _choose(Verdict, values.get("verdict"))
    chosen = _choose(Next, values.get("next"))
    cause = _choose(Cause, values.get("cause"))
    entries = re.finditer(r"\s*([^;]+):\s*(\d{1,6}|missing)\s*(?:;|$)", values.get("evidence", ""))
    evidence = [Evidence(item=entry[1], step=_number(entry[2])) for entry in entries]
    needed: dict[str, object] = {"evidence": evidence, "verdict": verdict, "next": chosen}
    if verdict is Verdict.FAILED:
        needed["cause"] = cause
    problem = next((f"no readable `{name}`" for name, value in needed.items() if not value), "")
    if not problem and list(values) != [name for name in FIELDS if name in values]:
        problem = "fields out of order"
    if chosen is None or (chosen is Next.FINISH) != (verdict is Verdict.SOLVED):
        problem = problem or "`next` contradicts `verdict`"
        chosen = Next.FINISH if verdict is Verdict.SOLVED else Next.REPLAN
    return Reflection(
        evidence=evidence,
        verdict=verdict,
        step=_number(values.get("step", "")),
        cause=cause,
        next=chosen,
        advice=values.get("advice", ""),
        problem=problem,
    )


def _choose(options: type[Choice], text: str | None) -> Choice | None:
    return next((option for option in options if option == (text or "").lower()), None)


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,6}", text) else None
