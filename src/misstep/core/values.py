"""Turning whatever users' code holds or returns into JSON data."""

import dataclasses
import enum
import json
import math
import re
from collections.abc import Mapping
from typing import Any

MAX_DEPTH = 40


def as_data(value: Any, _within: tuple[int, ...] = ()) -> Any:
    """A JSON-safe copy of `value`. Objects give their public attributes, and the rest their text."""
    if isinstance(value, enum.Enum):
        return as_data(value.value)
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()  # A lone surrogate cannot be stored.
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if id(value) in _within or len(_within) > MAX_DEPTH:
        return "..."
    within = (*_within, id(value))
    if isinstance(value, Mapping):
        return {as_data(str(key)): as_data(item, within) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return as_data(value._asdict(), within)
    if isinstance(value, list | tuple):
        return [as_data(item, within) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((as_data(item, within) for item in value), key=as_json)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return as_data({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, within)
    if not callable(value) and (attributes := public_attributes(value)):
        return as_data(attributes, within)
    # An address would make two equal states differ.
    return as_data(re.sub(r" at 0x[0-9a-fA-F]+", "", str(value)))


def public_attributes(value: Any) -> dict[str, Any]:
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def as_json(value: Any) -> str:
    """JSON on one line, whatever line breaks the value holds."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: str) -> str:
    return " ".join(text.split())


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}... [{len(text) - limit} characters cut]"
