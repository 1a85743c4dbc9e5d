"""Fitting arguments to a tool's JSON schema: converted where the meaning is certain, and else refused."""

import json
import re
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry

from misstep.core.values import as_json, shorten
from misstep.data.literals import decoded
from misstep.types.tools import Tool

NUMERAL = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?")
"""This matches a number without leading zeros or separators, which may mean something."""
ARTICLES = {"integer": "an integer", "array": "a list", "object": "an object", "string": "text in quotes"}


def aligned(value: Any, schema: Any) -> Any:
    """Convert the value to the schema's type, unless it fits already or could be read in two ways."""
    if not isinstance(schema, dict):
        return value
    kind = schema.get("type")
    branches = [schema | {"type": k} for k in kind] if isinstance(kind, list) else schema.get("anyOf")
    if (branches or "enum" in schema) and not _first_error(value, schema):
        return value
    if branches:
        readings = [read for branch in branches if not _first_error(read := aligned(value, branch), branch)]
    elif "enum" in schema:
        readings = [option for option in schema["enum"] if _folded(option) == _folded(value)]
    else:
        return _converted(value, kind, schema)
    return readings[0] if readings and all(read == readings[0] for read in readings) else value


def check_arguments(tool: Tool, arguments: dict[str, Any]) -> None:
    """Check arguments against the schema, raising ValueError with a message that the agent can act on."""
    if not (error := _first_error(arguments, tool.parameters)):
        return
    place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error.absolute_path).lstrip(".")
    given, wanted = shorten(as_json(error.instance), 40), error.validator_value
    if error.validator == "enum":
        problem = f"must be one of {shorten(', '.join(map(as_json, wanted)), 200)}, not {given}"
    elif error.validator == "type":
        kinds = wanted if isinstance(wanted, list) else [wanted]
        problem = f"must be {' or '.join(ARTICLES.get(kind, f'a {kind}') for kind in kinds)}, not {given}"
    else:
        problem = f"is refused: {shorten(error.message, 200)}"
    raise ValueError(f"`{place or tool.name}` {problem}")


def fits(value: Any, schema: Any) -> bool:
    return not _first_error(value, schema)


def _converted(value: Any, kind: Any, schema: dict[str, Any]) -> Any:
    if isinstance(value, str) and kind in ("array", "object"):
        value = parsed if isinstance(parsed := decoded(value), list if kind == "array" else dict) else value
    if kind == "object" and isinstance(value, dict):
        return {name: aligned(item, schema.get("properties", {}).get(name)) for name, item in value.items()}
    if kind == "array" and value is not None and not (isinstance(value, str) and "," in value):
        items = value if isinstance(value, list) else [value]
        return [aligned(item, schema.get("items")) for item in items]
    if kind in ("integer", "number") and isinstance(value, str) and NUMERAL.fullmatch(value.strip()):
        value = json.loads(value)
    if kind == "integer" and isinstance(value, float) and value.is_integer():
        return int(value)
    if kind == "boolean" and isinstance(value, str) and _folded(value) in ("true", "false"):
        return _folded(value) == "true"
    return str(value) if kind == "string" and type(value) is int else value


def _first_error(value: Any, schema: Any) -> Any:
    """Return the best error, or None if there is none or the schema is unreadable.

    The empty registry keeps `$ref` off the network.
    """
    try:
        return best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(value))
    except Exception:
        return None


def _folded(value: Any) -> str:
    return (value if isinstance(value, str) else as_json(value)).strip().casefold()
