"""Reading a model's reply: whether it has said enough, and how sure it was."""

import math
from collections.abc import Container

from misstep.render.plan import THOUGHT
from misstep.types.episode import Turn
from misstep.types.plan import Plan, parse_plan, render_plan
from misstep.types.reflection import field_spans


def plan_is_over(tools: Container[str], limit: int, text: str) -> bool:
    plan = parse_plan(text)
    # After an ending, or a line that names no tool, nothing that has an effect would be run.
    return bool(plan) and (len(plan) >= limit or plan[-1].looks or plan[-1].tool not in tools)


def step_in(text: str, number: int = 1, cut: bool = False) -> Plan:
    """Return the first call after any thoughts, or an empty plan if there is none."""
    lines = ("" if line.strip().casefold().startswith(THOUGHT) else line for line in text.split("\n"))
    return parse_plan("\n".join(lines), number, cut)[:1]


def wording(text: str) -> str:
    return render_plan(parse_plan(text))


def reflection_is_over(text: str) -> bool:
    fields = field_spans(text)
    return "advice" in fields or len(fields) < sum(bool(line.strip()) for line in text.split("\n"))


def verdict_token(turn: Turn) -> int | None:
    """Return the index of the verdict's first token."""
    start, _ = field_spans(turn.text).get("verdict", (len(turn.text), 0))
    return next((place for place, end in enumerate(turn.ends[: len(turn.logprobs)]) if end > start), None)


def confidence(turn: Turn) -> float | None:
    return None if (place := verdict_token(turn)) is None else math.exp(turn.logprobs[place])
