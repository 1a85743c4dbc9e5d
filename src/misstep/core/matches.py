"""Lining the critic's checklist up with the log.

A small critic reads a goal well, but is poor at finding `add mug` among the calls and at noticing that it is
not there. So items that spell out a call are looked up for it. The verdict stays its own.
"""

from collections.abc import Sequence

from misstep.core.episode import Step
from misstep.core.plan import parse_plan
from misstep.core.values import one_line, shorten

NAME_CHARS = 60


def name_of(step: Step) -> str:
    """The tool and its literal arguments: what can be read off the goal."""
    [call] = parse_plan(step.call)
    literals = [v for v in [*call.args, *call.kwargs.values()] if isinstance(v, str | int | float)]
    return " ".join([step.tool, *map(str, literals)])


def lined_up(checklist: str, log: Sequence[Step]) -> list[str]:
    """Changes that no item spells out, what seems left to do, and each item with its first call."""
    items = [item for part in checklist.split(";") if (item := one_line(part))]
    done = [step for step in log if step.ok]
    found = [(item, next((step.number for step in done if spells(item, step)), None)) for item in items]
    others = [
        (shorten(one_line(name_of(step)).replace(";", ","), NAME_CHARS), step.number)
        for step in done
        if not (step.read_only or step.routine or any(spells(item, step) for item in items))
    ]
    to_do = [item for item, number in found if not number]
    if others and not log[-1].attempt:  # After a repair, some of them are there to undo the rest.
        to_do.append(f"undo {others[0][0]}")
    # Each draft is labelled as the field that it feeds, which even an untrained model takes as a cue.
    lines = [
        "also did: " + ("; ".join(f"{name}: {number}" for name, number in others) or "nothing"),
        "draft advice: " + (", ".join(to_do) or "none"),
        "draft evidence: " + "; ".join(f"{item}: {number or '?'}" for item, number in found),
    ]
    return lines if items else []


def spells(item: str, step: Step) -> bool:
    """Whether the item is the step's tool, then whole values of its arguments in any order."""
    tool, _, rest = f"{item.casefold()} ".partition(" ")
    values = (one_line(str(value)).replace(";", ",").casefold() for value in step.arguments.values())
    unused = sorted(values, key=len, reverse=True)
    while value := next((value for value in unused if value and rest.startswith(f"{value} ")), None):
        rest = rest[len(value) + 1 :]
        unused.remove(value)
    return tool == step.tool.casefold() and not rest
