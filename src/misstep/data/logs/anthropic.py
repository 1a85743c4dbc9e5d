"""The content blocks of Anthropic's Messages API."""

from misstep.data.logs.format import (
    LEFT_OUT,
    Fields,
    LogFormat,
    Part,
    Result,
    call_of,
)


class Anthropic(LogFormat):
    name = "Anthropic messages"

    def part(self, fields: Fields) -> Part | None:
        kind = str(fields.get("type"))
        if kind.endswith("tool_use"):  # The provider's own and MCP's have longer names.
            return call_of(fields)
        if kind.endswith("tool_result"):
            return Result(fields.get("tool_use_id"), fields.get("content"), is_error=fields.get("is_error"))
        return LEFT_OUT if kind in ("thinking", "redacted_thinking") else None
