"""Breaking a solution on purpose."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from misstep.types.plan import Call, Plan, Reference, renumber, substitute
from misstep.types.reflection import Cause
from misstep.types.tools import ENDINGS, Tool

KINDS = {
    Cause.WRONG_ARGUMENT: 3,
    Cause.WRONG_TOOL: 3,
    Cause.MISSING_STEP: 3,
    Cause.REDUNDANT_STEP: 1,
    Cause.WRONG_ORDER: 1,
}
"""Each kind of break is made in proportion to its weight here."""
INSERTED = 0
"""An inserted call has this number, which nothing refers to."""


@dataclass(frozen=True)
class Break:
    plan: Plan
    kind: Cause
    steps: set[int | None]
    """A critic may name any of these steps. A missing step is None, or the one that fails without it."""


class Breaker:
    """A breaker borrows wrong values and calls from other solutions, so that they look plausible."""

    def __init__(self, solutions: Sequence[Plan]) -> None:
        self._calls = [call for plan in solutions for call in plan if call.tool not in ENDINGS]
        self._values: dict[tuple[str, int | str], list[Any]] = defaultdict(list)
        for call in self._calls:
            for slot, value in _slots(call).items():
                self._values[call.tool, slot].append(value)

    def broken(self, plan: Plan, tools: Mapping[str, Tool], rng: random.Random) -> Break:
        """Return the plan with one mistake. Whether that makes it fail is for the checker to say."""
        [kind] = rng.choices(list(KINDS), list(KINDS.values()))
        # Later steps are favoured: a broken first step only raises an error, which is easy to judge.
        [at] = rng.choices(range(len(plan)), range(1, len(plan) + 1))
        before, call, after = plan[:at], plan[at], plan[at + 1 :]
        middle = [call]
        steps: set[int | None] = {at + 1}
        if kind is Cause.MISSING_STEP:
            middle, steps = [], {None, at + 1}
        elif kind is Cause.WRONG_ARGUMENT:
            middle = [self._wrong_argument(call, rng)]
        elif kind is Cause.WRONG_TOOL:
            middle = [replace(self._other_call(call, tools, rng), number=call.number)]
        elif kind is Cause.REDUNDANT_STEP:
            middle = [call, replace(self._other_call(call, tools, rng), number=INSERTED)]
            steps = {at + 2}
        elif before:
            before, middle, steps = before[:-1], [call, before[-1]], {at, at + 1}
        return Break(renumber([*before, *middle, *after], 1), kind, steps)

    def _wrong_argument(self, call: Call, rng: random.Random) -> Call:
        slots = _slots(call)
        literals = [slot for slot, value in slots.items() if not isinstance(value, Reference)]
        if not slots:
            return call
        slot = rng.choice(literals or list(slots))
        others = [value for value in self._values[call.tool, slot] if value != slots[slot]]
        wrong = rng.choice(others) if others else _nudged(slots[slot], rng)
        if isinstance(slot, str):
            return replace(call, kwargs=call.kwargs | {slot: wrong})
        return replace(
            call, args=[wrong if index == slot else value for index, value in enumerate(call.args)]
        )

    def _other_call(self, call: Call, tools: Mapping[str, Tool], rng: random.Random) -> Call:
        """Return a call of another tool, on the same earlier result where there is one."""
        known = [other for other in self._calls if other.tool in tools and other.tool != call.tool]
        references: list[Reference] = []
        substitute([call.args, call.kwargs], references.append)
        alike = [other for other in known if bool(other.uses) == bool(references)] or known
        if not alike:
            return replace(call, tool=rng.choice(list(tools) or [call.tool]))
        name = rng.choice(sorted({other.tool for other in alike}))
        other = rng.choice([other for other in alike if other.tool == name])
        return other.with_references(lambda reference: references[0] if references else reference)


def _slots(call: Call) -> dict[int | str, Any]:
    return dict([*enumerate(call.args), *call.kwargs.items()])


def _nudged(value: Any, rng: random.Random) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + rng.randint(1, 9)
    if isinstance(value, str | list):
        return value[: len(value) // 2]
    return None
