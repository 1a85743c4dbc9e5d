"""What replayed solutions show of each tool: the fields of its result, and whether goals ask for it."""

from collections.abc import Collection, Sequence

from misstep.render.matches import spells
from misstep.types.episode import Step
from misstep.types.tools import Tool


class Study:
    def __init__(self) -> None:
        self._fields: dict[str, list[str]] = {}
        self._called: set[str] = set()
        self._asked_for: set[str] = set()

    def note(self, solution: Sequence[Step], milestones: Collection[str]) -> None:
        for step in solution:
            if fields := _fields_of(step.result):
                # Keys that differ from call to call are data, not fields.
                self._fields[step.tool] = [f for f in self._fields.get(step.tool, fields) if f in fields]
            self._called.add(step.tool)
            if any(spells(name, step) for name in milestones):
                self._asked_for.add(step.tool)

    def applied_to(self, tool: Tool) -> Tool:
        fields = tool.result_fields or self._fields.get(tool.name, [])
        routine = tool.name in self._called - self._asked_for
        return tool.model_copy(update={"result_fields": fields, "routine": routine})


def _fields_of(result: object) -> list[str]:
    if isinstance(result, list) and result:
        return [f"[0].{name}" for name in _fields_of(result[0])]
    return [name for name in result if name.isidentifier()] if isinstance(result, dict) else []
