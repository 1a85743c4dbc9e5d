"""Values that were written as text, in JSON or as Python prints them. Nothing is ever run."""

import ast
import datetime
import json
import warnings
from contextlib import suppress
from typing import Any

from misstep.core import limits
from misstep.core.values import as_data

UNREAD = object()
REPR_CHARS = 100_000
"""A longer repr is left as text, since parsing one takes far more memory than JSON does."""
TIMES = {"date": datetime.date, "datetime": datetime.datetime, "time": datetime.time}
WRAPPERS = {"Decimal", "UUID", "Timestamp", "PosixPath", "WindowsPath", "OrderedDict"}
FAILURES = ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError


def decoded(value: Any) -> Any:
    """Decode an object or list that is stored as JSON text, as loggers often do."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            limits.check_json(value)
            parsed = json.loads(value, strict=False, parse_constant=str)
            limits.check_size(parsed)
            return as_data(parsed) if "\\ud" in value or "\\uD" in value else parsed
    return value


def literal(text: str) -> Any:
    """Parse JSON, or Python as pandas writes it. Return `UNREAD` for anything else."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(*FAILURES), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
    return UNREAD


def printed(text: str) -> Any:
    """Read what `str` made of a container or a dataclass, as `as_data` would have. Other text is returned."""
    if text.endswith(("}", "]", ")")) and len(text) <= REPR_CHARS:
        with suppress(*FAILURES), warnings.catch_warnings(action="ignore"):
            if isinstance(value := _value(ast.parse(text, mode="eval").body), dict | list):
                return as_data(value)
    return text


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [*map(_value, items)]
        case ast.Dict(keys, values):
            return dict(zip(map(_value, keys), map(_value, values), strict=True))
        case ast.Name("nan" | "inf" as name):
            return float(name)
        case ast.Name("NaT"):
            return None
        case ast.Call(ast.Attribute(ast.Name("datetime"), name), parts, []) if name in TIMES:
            return str(TIMES[name](*map(_value, parts)))
        case ast.Call(ast.Attribute(ast.Name("np"), _), [inner], []):
            return _value(inner)
        case ast.Call(ast.Name(name), [inner], []) if name in WRAPPERS:
            return _value(inner)
        case ast.Call(ast.Name(name), [], [_, *_] as fields) if name[0].isupper():
            return {field.arg: _value(field.value) for field in fields}
    return ast.literal_eval(node or "")
