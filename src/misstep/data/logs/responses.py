"""The items of OpenAI's Responses API, which the Agents SDK also keeps."""

from typing import Any

from misstep.data.logs.format import (
    Entry,
    Fields,
    LogFormat,
    Part,
    Result,
    Unread,
    call_of,
    first,
    system_entry,
)
from misstep.types.messages import ASSISTANT, SYSTEM, TOOL, USER


class Responses(LogFormat):
    name = "OpenAI Responses"

    def request(self, record: Fields) -> list[Any] | None:
        items = record.get("input")
        if isinstance(items, str) and "model" in record:
            items = [Entry(USER, [items])]
        return [*system_entry(record.get("instructions")), *items] if isinstance(items, list) else None

    def reply(self, response: Fields) -> list[Any] | None:
        return response["output"] if isinstance(response.get("output"), list) else None

    def entry(self, fields: Fields) -> Entry | None:
        kind = str(fields.get("type"))
        if kind == "function_call":
            return Entry(ASSISTANT, [call_of(fields, fields.get("call_id"))], joins=True)
        if kind == "function_call_output":
            return Entry(TOOL, [Result(fields.get("call_id"), fields.get("output"))])
        if kind == "mcp_call":  # The provider made it, and the item holds its result.
            result = Result(
                fields.get("id"), first(fields, "error", "output"), is_error=bool(fields.get("error")) or None
            )
            return Entry(ASSISTANT, [call_of(fields), result])
        if kind in ("reasoning", "mcp_list_tools"):
            return Entry(SYSTEM, [])
        is_item = kind.endswith(
            ("_call", "_call_output", "_request", "_response", "_reference", "compaction")
        )
        return Entry(SYSTEM, [Unread(kind)]) if is_item and "role" not in fields else None

    def part(self, fields: Fields) -> Part | None:
        return call_of(fields, fields.get("call_id")) if fields.get("type") == "function_call" else None
