"""BFCL's rules for single-turn Python tasks, as milestones. A test holds them to BFCL's own checker."""

import re
from typing import Any

from misstep import Task

TYPES = {"string": str, "any": str, "integer": int, "float": float, "boolean": bool, "dict": dict}
TYPES |= {"array": list, "tuple": list}
OMITTED = ""
"""Among a parameter's accepted values, this says that it may be left out."""


def check(task: Task, env: Any, answer: Any) -> dict[str, bool]:
    return milestones(task.setup["functions"], task.setup["expected"], env.calls)


def milestones(
    functions: list[dict[str, Any]], expected: list[dict[str, Any]], calls: list[tuple[str, dict[str, Any]]]
) -> dict[str, bool]:
    """One for each expected call, in any order, and one for making no other. So irrelevance needs no call."""
    schemas = {function["name"]: function["parameters"] for function in reversed(functions)}
    unmatched = list(calls)
    met: dict[str, bool] = {}
    for entry in expected:
        [(name, accepted)] = entry.items()
        fits = (
            i
            for i, (tool, given) in enumerate(unmatched)
            if tool == name and _fits(given, accepted, schemas[name])
        )
        index = next(fits, None)
        if index is not None:
            del unmatched[index]
        repeats = sum(label.split(" #")[0] == name for label in met)
        met[f"{name} #{repeats + 1}" if repeats else name] = index is not None
    return met | {"no other call": not unmatched}


def _fits(given: dict[str, Any], accepted: dict[str, list[Any]], schema: dict[str, Any]) -> bool:
    needed = {name for name, options in accepted.items() if OMITTED not in options} | set(schema["required"])
    allowed = accepted.keys() & schema["properties"].keys()
    return needed <= given.keys() <= allowed and all(
        _accepts(value, accepted[name], schema["properties"][name]) for name, value in given.items()
    )


def _accepts(value: Any, options: list[Any], schema: dict[str, Any]) -> bool:
    declared = TYPES[schema["type"]]
    inner = TYPES[schema["items"]["type"]] if declared is list else None
    if declared is float and type(value) is int:
        value = float(value)
    written = _type_of(options)
    well_typed = type(value) is declared and (
        inner is None
        or any(
            not isinstance(o, list) or all(type(v) in (inner, _type_of(o)) for v in value) for o in options
        )
    )
    # Where the answer is written in another type than the schema's, such as a variable's name, it is exact.
    if not well_typed or written not in (None, declared):
        return (well_typed or type(value) is written is not declared) and value in options
    if declared is dict:
        return any(_dict_fits(value, option) for option in options if option != OMITTED)
    if inner is dict:
        return any(len(o) == len(value) and all(map(_dict_fits, value, o)) for o in options)
    if declared is list:
        return [*map(_loosened, value)] in [[*map(_loosened, option)] for option in options]
    return _loosened(value) in map(_loosened, options)


def _dict_fits(value: Any, accepted: dict[str, list[Any]]) -> bool:
    needed = {key for key, options in accepted.items() if OMITTED not in options}
    return (
        isinstance(value, dict)
        and needed <= value.keys() <= accepted.keys()
        and all(_loosened(item) in map(_loosened, accepted[key]) for key, item in value.items())
    )


def _type_of(options: list[Any]) -> type | None:
    return next((type(option) for option in options if option != OMITTED), None)


def _loosened(value: Any) -> Any:
    """Text matches whatever its case, spacing, quote marks and light punctuation."""
    return re.sub(r"[ ,./\-_*^]", "", value).lower().replace("'", '"') if isinstance(value, str) else value
