"""Finding the tools of a user's class or module."""

import inspect
from typing import Any

from misstep.core.errors import UserError
from misstep.envs import modules
from misstep.envs.frameworks import FrameworkTool, definition, is_framework_tool, wrapped_functions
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
    """The finder describes each class's tools once, since episodes make many instances of it."""

    def __init__(self) -> None:
        self._methods: dict[type, dict[str, Method]] = {}
        self._described: dict[str, FrameworkTool] = {}

    def __call__(self, instance: Any) -> dict[str, Method]:
        natives = framework_tools(instance)
        wrapped = [function for native in natives.values() for function in wrapped_functions(native)]
        tools = {
            name: method
            for name, method in self._plain(instance).items()
            if not wrapped or getattr(instance, name) not in wrapped
        }
        for attribute, native in natives.items():
            if attribute in RESERVED:
                raise UserError(f"A tool is held as `{attribute}`, which misstep calls itself. Rename it.")
            if native.name in tools:
                raise UserError(f"Two tools are called `{native.name}`. Rename one.")
            described = self._described.get(attribute)
            if not described or described.definition != definition(native):
                described = self._described[attribute] = FrameworkTool(attribute, native)
            tools[native.name] = described
        return tools

    def _plain(self, instance: Any) -> dict[str, Method]:
        kind = type(instance)
        is_module = isinstance(instance, modules.Functions)
        if kind in self._methods and not (is_module and not modules.hints_last(instance)):
            return self._methods[kind]
        names = modules.tool_names(instance) if is_module else public_methods(kind)
        self._methods[kind] = {n: Method(n, getattr(instance, n)) for n in names if n not in RESERVED}
        return self._methods[kind]


def public_methods(kind: type) -> list[str]:
    return [
        name
        for name, value in _members(kind).items()
        if inspect.isroutine(value) and not name.startswith("_")
        if callable(value) or isinstance(value, classmethod)
    ]


def framework_tools(instance: Any) -> dict[str, Any]:
    """Return the LangChain and Agents SDK tools among an object's public attributes, each one once."""
    if isinstance(instance, modules.Functions):
        members = modules.exported(instance)
    else:
        members = _members(type(instance)) | getattr(instance, "__dict__", {})
        members = {name: value for name, value in members.items() if not name.startswith("_")}
    attributes = {id(value): name for name, value in members.items() if is_framework_tool(value)}
    return {name: members[name] for name in attributes.values() if getattr(members[name], "is_enabled", True)}


def _members(kind: type) -> dict[str, Any]:
    return {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
