"""Turning whatever users' code holds or returns into JSON data."""

import dataclasses
import enum
import json
import math
import re
import sqlite3
from collections.abc import Iterator, Mapping, MappingView
from itertools import islice
from typing import Any

MAX_DEPTH = 40
MAX_YIELDED = 100_000


def as_result(value: Any) -> Any:
    """Return what a tool gave back as JSON data. Unlike `as_data`, it uses up generators and cursors."""
    return as_data(value, _drains=True)


def as_data(value: Any, _within: tuple[int, ...] = (), _drains: bool = False) -> Any:
    """Return a JSON-safe copy of `value`. Objects give their public attributes, and the rest their text."""
    if isinstance(value, enum.Enum):
        return as_data(value.value)
    if (origin := str(type(value).__module__)) != "builtins" and (
        origin.startswith("pandas") or hasattr(type(value), "__array__")
    ):
        value = _unboxed(value)
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()  # A lone surrogate cannot be stored.
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if id(value) in _within or len(_within) > MAX_DEPTH:
        return "..."
    within = (*_within, id(value))
    if isinstance(value, sqlite3.Row):
        value = dict(value)
    elif isinstance(value, range | MappingView) or (_drains and isinstance(value, Iterator)):
        value = list(islice(value, MAX_YIELDED))  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return {as_data(str(key)): as_data(item, within, _drains) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return as_data(value._asdict(), within, _drains)
    if isinstance(value, list | tuple):
        return [as_data(item, within, _drains) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((as_data(item, within, _drains) for item in value), key=as_json)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return as_data({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, within, _drains)
    if not callable(value) and (attributes := public_attributes(value)):
        return as_data(attributes, within, _drains)
    # An address would make two equal states differ.
    return as_data(re.sub(r" at 0x[0-9a-fA-F]+", "", str(value)))


def _unboxed(value: Any) -> Any:
    """Turn an array, frame or scalar into Python's own types, without importing NumPy or pandas."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "to_dict") and hasattr(value, "notna"):
        # Labels are data, but row numbers that a filter left behind are not.
        labelled = any(value.index.names) or value.index.dtype.kind not in "iu"
        cells = value.astype(object).where(value.notna(), None)
        if value.ndim == 1:
            return cells.to_dict() if labelled and value.index.is_unique else cells.tolist()
        if labelled and not set(value.index.names) & set(value.columns):
            cells = cells.reset_index()
        return cells.to_dict("records")
    if hasattr(value, "tolist"):
        # As Python values, times in nanoseconds would be bare integers.
        is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m")
        return (value.astype(str) if is_time else value).tolist()
    return str(value) if hasattr(value, "isoformat") else value


def public_attributes(value: Any) -> dict[str, Any]:
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def as_json(value: Any) -> str:
    """Write the value as JSON on one line, whatever line breaks the value holds."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: str) -> str:
    return " ".join(text.split())


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}... [{len(text) - limit} characters cut]"
