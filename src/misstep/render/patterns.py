"""A regular expression for plans that call only the given tools, with arguments that their schemas allow."""

import re
from collections.abc import Iterable
from typing import Any

from misstep.core.values import as_json
from misstep.types.plan import written_name
from misstep.types.tools import ENDINGS, Tool

STRING = r'"([^"\\\x00-\x1f]|\\["\\nt])*"'
INTEGER = r"-?(0|[1-9][0-9]*)"
NUMBER = rf"{INTEGER}(\.[0-9]+)?(e[-+]?[0-9]{{1,2}})?"
BOOLEAN = "(True|False|true|false)"
NULL = "(None|null)"
REFERENCE = rf"\$[1-9][0-9]?(\.[A-Za-z_][A-Za-z0-9_]*|\[({INTEGER}|{STRING})\])*"
SCALARS = {"string": STRING, "integer": INTEGER, "number": NUMBER, "boolean": BOOLEAN, "null": NULL}
DEPTH = 2
"""Lists and objects may nest this deep. Each level multiplies the pattern's size."""


def plan_pattern(tools: Iterable[Tool], stepwise: bool = False) -> str:
    line = rf"[1-9][0-9]?\. ({'|'.join(map(_call, [*tools, *ENDINGS.values()]))})"
    return rf"thought: [ -~]{{1,80}}(\n{line})?" if stepwise else rf"({line}(\n{line})*(\n\.\.\.)?)?"


def _call(tool: Tool) -> str:
    """Return a call's pattern. Arguments are in schema order, and only leading required ones may be bare."""
    named = [
        rf"{_literal(written_name(name))}={_value(schema, DEPTH)}" for name, schema in tool.properties.items()
    ]
    needed = [name in tool.required for name in tool.properties]
    leading = [*needed, False].index(False)
    bare = [_value(schema, DEPTH) for schema in list(tool.properties.values())[:leading]]

    def rest(start: int) -> str:
        pairs = zip(named[start:], needed[start:], strict=True)
        return "".join(f", {argument}" if must else f"(, {argument})?" for argument, must in pairs)

    ways = [", ".join(bare) + rest(leading)] if bare else []
    for first, argument in enumerate(named):
        ways.append(argument + rest(first + 1))
        if needed[first]:
            break
    return rf"{_literal(tool.name)}\(({'|'.join(ways)}){'' if any(needed) else '?'}\)"


def _value(schema: Any, depth: int) -> str:
    return f"({REFERENCE}|{'|'.join(_literals(schema if isinstance(schema, dict) else {}, depth))})"


def _literals(schema: dict[str, Any], depth: int) -> list[str]:
    if options := schema.get("enum"):
        return [_literal(as_json(option)) for option in options]
    if branches := schema.get("anyOf"):
        return [_value(branch, depth) for branch in branches]
    kind = schema.get("type")
    if isinstance(kind, str) and kind in SCALARS:
        return [SCALARS[kind]]
    if not depth:
        return [STRING, NUMBER, BOOLEAN, NULL]
    item, entry = _value(schema.get("items"), depth - 1), f"{STRING}: {_value({}, depth - 1)}"
    nested = {"array": rf"\[({item}(, {item})*)?\]", "object": rf"\{{({entry}(, {entry})*)?\}}"}
    is_nested = isinstance(kind, str) and kind in nested
    return [nested[str(kind)]] if is_nested else [*_literals({}, 0), *nested.values()]


def _literal(text: str) -> str:
    """Escape text for a pattern. `re.escape` also escapes characters that other engines want left alone."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", lambda match: "\\" + match[0], text)
