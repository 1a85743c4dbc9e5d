"""Finding the tools of a user's class or module."""

import inspect
from typing import Any

from misstep.envs import modules
from misstep.envs.schema import Method

RESERVED = {
    "reset",
    "close",
    "get_reward",
    "begin_turn",
    "begin_attempt",
    "list_tools",
    "call_tool",
    "snapshot",
}


class MethodFinder:
    """Describes each class's tools once, since episodes make many instances of it."""

    def __init__(self) -> None:
        self._methods: dict[type, dict[str, Method]] = {}

    def __call__(self, instance: Any) -> dict[str, Method]:
        kind = type(instance)
        is_module = isinstance(instance, modules.Functions)
        if kind in self._methods and not (is_module and not modules.hints_last(instance)):
            return self._methods[kind]
        names = modules.tool_names(instance) if is_module else public_methods(kind)
        self._methods[kind] = {n: Method(n, getattr(instance, n)) for n in names if n not in RESERVED}
        return self._methods[kind]


def public_methods(kind: type) -> list[str]:
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    return [
        name
        for name, value in members.items()
        if inspect.isroutine(value) and not name.startswith("_")
        if callable(value) or isinstance(value, classmethod)
    ]
