"""A module of functions as an environment. It is run anew for each episode, so its globals start fresh."""

import copy
import inspect
from pathlib import Path
from types import ModuleType
from typing import Any

from misstep.core.errors import UserError
from misstep.envs.frameworks import is_framework_tool
from misstep.envs.state import is_state


class Source:
    def __init__(self, module: ModuleType) -> None:
        if not str(getattr(module, "__file__", "")).endswith(".py"):
            raise UserError(f"`env`: {module.__name__} is not a Python file. Name one, or a class in it.")
        self.module, self.path = module, Path(str(module.__file__))
        self.code = compile(self.path.read_bytes(), self.path, "exec", dont_inherit=True)
        classes = [
            name for name, kind in vars(module).items() if inspect.isclass(kind) and _is_own(kind, module)
        ]
        self.has_classes = bool(classes)
        has_tools = _tools_in(vars(module), module) or any(map(is_framework_tool, vars(module).values()))
        if classes and not has_tools:
            raise UserError(
                f"`env`: {self.path} has no public functions. Write it as path.py:name to use a class, "
                f"such as {self.path.name}:{classes[-1]}."
            )

    def fresh_globals(self) -> dict[str, Any]:
        names = {key: getattr(self.module, key) for key in ("__name__", "__file__", "__package__")}
        exec(self.code, names)
        return names


class Functions:
    """A checker reads the module's globals as this object's attributes."""

    def __init__(self, source: Source) -> None:
        self._source, self._globals = source, source.fresh_globals()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._globals:
            raise AttributeError(name)
        return self._globals[name]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Functions":
        twin = Functions(self._source)
        twin._globals.update(copy.deepcopy(state_globals(self), memo))
        return twin


def state_globals(functions: Functions) -> dict[str, Any]:
    names = functions._globals
    return {name: value for name, value in names.items() if not name.startswith("__") and is_state(value)}


def tool_names(functions: Functions) -> list[str]:
    return _tools_in(functions._globals, functions._source.module)


def exported(functions: Functions) -> dict[str, Any]:
    """Return the globals in `__all__`, or else all the public ones."""
    names = functions._globals
    return {n: names[n] for n in names.get("__all__", names) if n in names and not n.startswith("_")}


def _tools_in(names: dict[str, Any], module: ModuleType) -> list[str]:
    """Name the functions in `__all__`, or else the public ones that the module defines and did not import."""
    defined = (name for name, value in names.items() if not name.startswith("_") and _is_own(value, module))
    return [
        name
        for name in names.get("__all__", defined)
        if callable(value := names.get(name)) and not inspect.isclass(value) and not is_framework_tool(value)
    ]


def hints_last(functions: Functions) -> bool:
    """Return whether one copy's hints serve for the next. A module's own enum is a new class in each."""
    return not functions._source.has_classes


def _is_own(value: Any, module: ModuleType) -> bool:
    return getattr(value, "__module__", None) == module.__name__
