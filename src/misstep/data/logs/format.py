"""What each log format's reader does.

Formats mix: a Langfuse trace may hold LangChain's messages, and those Anthropic's parts. So every reader is
asked about each record, entry and part, and answers None for one that is not its own.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from misstep.core.values import as_json
from misstep.data.literals import decoded
from misstep.types.messages import ASSISTANT, SYSTEM, TOOL, USER, Message, ToolCall
from misstep.types.tools import ENDINGS

Fields = dict[str, Any]
"""These are an object's fields that are not null, with their names in snake case."""
ROLES = {"system": SYSTEM, "developer": SYSTEM, "user": USER, "human": USER, "tool": TOOL, "function": TOOL}
ROLES |= dict.fromkeys(("assistant", "ai", "model", "gpt"), ASSISTANT)
LEFT_OUT = ""
"""This stands for a part that is understood and not wanted, such as a model's reasoning."""


class Result(NamedTuple):
    call_id: Any
    content: Any
    """This is text, a value or a list of content parts."""
    name: Any = ""
    is_error: bool | None = None


class Unread(NamedTuple):
    kind: str


Part = str | ToolCall | Result | Message | Unread


class Entry(NamedTuple):
    role: str
    parts: list[Any]
    """Each is a `Part`, or as it was logged."""
    usage: Any = None
    joins: bool = False
    """Its calls belong to the assistant's message before it, if that is the last."""


class LogFormat(Protocol):
    name: str

    def requests(self, record: Fields) -> list[Fields] | None:
        """Return the records of the model calls that a trace holds."""
        return None

    def request(self, record: Fields) -> list[Any] | None:
        """Return the entries that were sent to the model, with the system prompt."""
        return None

    def reply(self, response: Fields) -> list[Any] | None:
        """Return the entries that the model wrote."""
        return None

    def tools(self, request: Fields) -> list[Any] | None:
        """Return the tools, each with a `name` and `parameters`."""
        return None

    def entry(self, fields: Fields) -> Entry | None:
        return None

    def part(self, fields: Fields) -> Part | None:
        return None


def fields_of(value: Any) -> Fields:
    value = decoded(value)
    if not isinstance(value, dict):
        return {}
    return {_snake_case(key): item for key, item in value.items() if item is not None}


@lru_cache(4096)
def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()


def first(fields: Fields, *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def role_of(name: Any) -> str:
    if not (role := ROLES.get(str(name).lower())):
        raise ValueError("a message whose `role` is not user, assistant, tool or system")
    return role


def system_entry(content: Any) -> list[Entry]:
    return [Entry(SYSTEM, listed(content))] if content else []


def call_of(value: Any, call_id: Any = None) -> ToolCall:
    """Read a call that has a `name`, and its arguments under any of the usual keys."""
    outer = fields_of(value)
    function = fields_of(outer.get("function", outer))
    if not function.get("name") or not isinstance(function["name"], str):
        raise ValueError("a tool call with no name")
    arguments = decoded(first(function, "arguments", "input", "args", "parameters") or {})
    arguments = arguments if isinstance(arguments, dict | str) else as_json(arguments)
    return ToolCall(str(call_id or outer.get("id") or ""), plan_name(function["name"]), arguments)


def plan_name(name: str) -> str:
    """Return the nearest name to the tool's that a plan can write."""
    name = re.sub(r"[^\w.\-/]", "_", name)
    return name if re.match(r"\d*[A-Za-z_]", name) and name not in ENDINGS else f"tool_{name}"
