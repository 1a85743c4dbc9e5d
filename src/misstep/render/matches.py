"""Lining the critic's checklist up with the log.

A small critic reads a goal well, but is poor at finding `add mug` among the calls and at noticing that it is
not there. So items that spell out a call are looked up for it. The verdict stays its own.
"""

from collections.abc import Sequence

from misstep.core.values import one_line, shorten
from misstep.render.grounding import unseen_ids
from misstep.types.episode import Step
from misstep.types.grade import DECLINED
from misstep.types.plan import Call, parse_plan
from misstep.types.reflection import Cause
from misstep.types.settings import Format
from misstep.types.tools import CANNOT, ENDINGS

QUOTED_CHARS = 60


def name_of(step: Step, goal: str | None = None) -> str:
    """Return the tool and its literal arguments, less long text and any id that a given goal lacks."""
    [call] = parse_plan(step.call)
    if goal is None:
        return name_of_call(call)
    looked_up = [value for name, value in step.arguments.items() if unseen_ids({name: value}, lambda: goal)]
    kept = [v for v in literals_of(call) if v not in looked_up and len(str(v)) <= QUOTED_CHARS]
    return " ".join([call.tool, *map(str, kept)])


def name_of_call(call: Call) -> str:
    return " ".join([call.tool, *map(str, literals_of(call))])


def literals_of(call: Call) -> list[str | int | float]:
    return [v for v in [*call.args, *call.kwargs.values()] if isinstance(v, str | int | float)]


def items_of(checklist: str) -> list[str]:
    return [item for part in checklist.split(";") if (item := one_line(part))]


def lined_up(checklist: str, log: Sequence[Step], form: Format = Format.PLAN) -> list[str]:
    """Draft a reflection's fields under their own names, which even a tiny model takes as a cue."""
    if not (items := items_of(checklist)):
        return []
    matches = [(item, _meeting(item, log, form)) for item in items]
    unasked = _unasked(items, log)
    matches += [(f"undo {_short(name_of(step))}", None) for step in unasked[:1]]
    evidence = "draft evidence: " + "; ".join(f"{item}: {number or '?'}" for item, number in matches)
    if not (to_do := [item for item, number in matches if not number]):
        return [evidence]
    wrong = _first_wrong(unasked, log)
    return [
        f"draft step: {wrong.number if wrong else 'none'}",
        f"draft cause: {_cause(wrong, to_do)}",
        f"draft advice: {', '.join(to_do)}",
        evidence,
    ]


def drafted(checklist: str, log: Sequence[Step]) -> tuple[bool, Step | None]:
    """Return whether the log looks solved by matching alone, and its first unasked change or error."""
    items = items_of(checklist)
    unasked = _unasked(items, log) if items else []
    wrong = _first_wrong(unasked, log)
    if not items:
        return wrong is None, wrong
    return all(_meeting(item, log) for item in items) and not unasked, wrong


def _meeting(item: str, log: Sequence[Step], form: Format = Format.PLAN) -> int | None:
    """Return the number of the first step that does what the item says."""
    call = CANNOT if item == DECLINED and form is not Format.PLAN_V1 else item
    return next((step.number for step in log if step.ok and spells(call, step)), None)


def _first_wrong(unasked: Sequence[Step], log: Sequence[Step]) -> Step | None:
    errors = [step for step in log if not step.ok and step.attempt == log[-1].attempt]
    return min([*unasked, *errors], key=lambda step: step.number, default=None)


def _unasked(items: Sequence[str], log: Sequence[Step]) -> list[Step]:
    """Return the changes that no item spells out.

    A repair's is taken to undo an earlier one with the same arguments.
    """
    standing: list[Step] = []
    for step in log:
        changes = step.ok and not (step.read_only or step.routine or step.tool in ENDINGS)
        if not changes or any(spells(item, step) for item in items):
            continue
        earlier = (s for s in standing if s.attempt < step.attempt and s.tool != step.tool)
        if undone := next((s for s in earlier if s.arguments == step.arguments), None):
            standing.remove(undone)
        else:
            standing.append(step)
    return standing


def _cause(wrong: Step | None, to_do: Sequence[str]) -> str:
    """Draft the cause of a failure. An error is only quoted: what it means is for the critic to learn."""
    if wrong is None:
        return Cause.MISSING_STEP
    if not wrong.ok:
        return _short(wrong.error)
    if len(to_do) == 1:
        return Cause.REDUNDANT_STEP
    wanted = any(item.casefold().startswith(f"{wrong.tool.casefold()} ") for item in to_do)
    return Cause.WRONG_ARGUMENT if wanted else Cause.WRONG_TOOL


def _short(text: str) -> str:
    return shorten(one_line(text).replace(";", ","), QUOTED_CHARS)


def spells(item: str, step: Step) -> bool:
    """Return whether the item is the step's tool, then whole values of its arguments in any order."""
    tool, _, rest = f"{item.casefold()} ".partition(" ")
    values = (one_line(str(value)).replace(";", ",").casefold() for value in step.arguments.values())
    unused = sorted(values, key=len, reverse=True)
    while value := next((value for value in unused if value and rest.startswith(f"{value} ")), None):
        rest = rest[len(value) + 1 :]
        unused.remove(value)
    return tool == step.tool.casefold() and not rest
