"""The recorded calls of imported episodes, as tools. Nothing is executed."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from misstep.core.keys import digest
from misstep.data.logs.tasks import read_logs
from misstep.types.tools import ENDINGS, TYPES, Tool


class Logged:
    """A call that the log holds gets its recorded result or error. Any other seems to work, as most wrong
    calls really do: an error for it would give the grade away to the critic."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools

    def reset(self, calls: list[dict[str, Any]]) -> None:
        self._calls = [(digest(call["tool"], call["arguments"]), call) for call in calls]
        self._made: Counter[str] = Counter()
        self.begin_turn()

    def begin_turn(self) -> None:
        self.made: dict[str, bool] = {}

    def snapshot(self) -> Any:
        return {"made": self.made}

    def list_tools(self) -> Sequence[Tool]:
        return self._tools

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        action = digest(name, arguments)
        recorded = [(place, call) for place, (key, call) in enumerate(self._calls) if key == action]
        worked = [(place, call) for place, call in recorded if "error" not in call]
        if (
            recorded
            and "error" in recorded[0][1]
            and not (worked and self._is_fixed(recorded[0][0], worked[0][0]))
        ):
            raise ValueError(recorded[0][1]["error"])
        alike = [call for _, call in self._calls if call["tool"] == name and "error" not in call]
        results = [call["result"] for call in [call for _, call in worked] or alike[:1]] or [None]
        self._made[action] += 1
        self.made[action] = True
        return results[min(self._made[action], len(results)) - 1]

    def _is_fixed(self, failed: int, worked: int) -> bool:
        """Return whether all that the log did between a call's failure and its success has been done."""
        return all(self._made[key] for key, call in self._calls[failed:worked] if "error" not in call)


def catalogue(files: Iterable[str]) -> list[Tool]:
    """Return the tools as the logs last described them, or else as their calls show them."""
    described: dict[str, Tool] = {}
    seen: dict[str, list[dict[str, Any]]] = {}
    for episode in read_logs([*files], "tasks"):
        described |= {tool.name: tool for tool in episode.origin.tools} if episode.origin else {}
        for step in (step for step in episode.steps if step.ok and step.tool not in ENDINGS):
            kinds = {name: type(value) for name, value in step.arguments.items()}
            if kinds not in seen.setdefault(step.tool, []):
                seen[step.tool].append(kinds)
    tools = described | {name: _widened(described.get(name), name, calls) for name, calls in seen.items()}
    return list(tools.values())


def _widened(tool: Tool | None, name: str, calls: list[dict[str, type]]) -> Tool:
    """Widen the tool's schema to fit every call that worked, since it may have changed after them."""
    properties, names = dict(tool.properties if tool else {}), {kind: key for key, kind in TYPES.items()}
    for argument in dict.fromkeys(argument for call in calls for argument in call):
        kind, *others = {names.get(call[argument]) for call in calls if argument in call}
        properties.setdefault(argument, {"type": kind} if kind and not others else {})
    required = [key for key in (tool.required if tool else properties) if all(key in call for call in calls)]
    parameters = {"type": "object", "properties": properties, "required": required}
    return (tool or Tool(name=name)).model_copy(update={"parameters": parameters})
