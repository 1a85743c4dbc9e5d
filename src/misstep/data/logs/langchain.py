"""LangChain's messages, from `model_dump`, `messages_to_dict` or `dumpd`."""

import re
from typing import Any

from misstep.data.logs.format import (
    Entry,
    Fields,
    LogFormat,
    Result,
    call_of,
    fields_of,
    first,
    listed,
    role_of,
)
from misstep.types.messages import TOOL

KIND = re.compile(r"(system|human|ai|tool|function)(message(chunk)?)?", re.IGNORECASE)


class LangChain(LogFormat):
    name = "LangChain"

    def entry(self, fields: Fields) -> Entry | None:
        name = fields.get("type")
        if name == "constructor":
            name, fields = [None, *listed(fields.get("id"))][-1], fields_of(fields.get("kwargs"))
        elif isinstance(fields.get("data"), dict):
            fields = fields_of(fields["data"])
        if "role" in fields or "content" not in fields or not (kind := KIND.fullmatch(str(name))):
            return None
        if (role := role_of(kind[1])) == TOOL:
            is_error = fields.get("status") == "error" or None
            return Entry(
                TOOL, [Result(fields.get("tool_call_id"), fields["content"], fields.get("name"), is_error)]
            )
        calls = [*listed(fields.get("tool_calls")), *listed(fields.get("invalid_tool_calls"))]
        raw = fields_of(fields.get("additional_kwargs"))
        calls = calls or listed(first(raw, "tool_calls", "function_call"))
        # A provider's own blocks repeat the calls.
        content = [part for part in listed(fields["content"]) if not (calls and _is_call(part))]
        return Entry(role, [*content, *map(call_of, calls)], fields.get("usage_metadata"))


def _is_call(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("tool_use", "tool_call", "function_call")
