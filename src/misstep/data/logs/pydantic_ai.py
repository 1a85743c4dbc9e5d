"""PydanticAI's messages, from `all_messages_json`."""

from typing import Any

from misstep.data.logs.format import (
    LEFT_OUT,
    Entry,
    Fields,
    LogFormat,
    Part,
    Result,
    Unread,
    call_of,
    fields_of,
    listed,
)
from misstep.types.messages import ASSISTANT, SYSTEM, USER, Message

SETTINGS = ("instruction", "tool-availability", "capability", "model-settings", "thinking")
"""Parts whose kinds begin with these hold nothing that was said or done."""


class PydanticAi(LogFormat):
    name = "PydanticAI"

    def entry(self, fields: Fields) -> Entry | None:
        if fields.get("kind") not in ("request", "response") or "parts" not in fields:
            return None
        parts: list[Any] = (
            [Message(SYSTEM, str(fields["instructions"]))] if fields.get("instructions") else []
        )
        for part in map(fields_of, listed(fields["parts"])):
            parts += listed(part.get("content")) if part.get("part_kind") == "user-prompt" else [part]
        return Entry(USER if fields["kind"] == "request" else ASSISTANT, parts, fields.get("usage"))

    def part(self, fields: Fields) -> Part | None:
        if not (kind := str(fields.get("part_kind", ""))):
            return None
        content, call_id, name = (fields.get(key) for key in ("content", "tool_call_id", "tool_name"))
        if kind.endswith("tool-call"):
            return call_of({"name": name, "arguments": fields.get("args")}, call_id)
        if kind.endswith("tool-return") or (kind == "retry-prompt" and name):
            is_error = kind == "retry-prompt" or fields.get("outcome", "success") != "success"
            return Result(call_id, content, name, is_error or None)
        if kind == "system-prompt":
            return Message(SYSTEM, str(content))
        return str(content) if kind == "text" else LEFT_OUT if kind.startswith(SETTINGS) else Unread(kind)
