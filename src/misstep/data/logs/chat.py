"""OpenAI's chat messages, also as a trajectory with a reward, and with parts that hold a `value`."""

from typing import Any

from misstep.data.literals import decoded
from misstep.data.logs.format import (
    LEFT_OUT,
    Entry,
    Fields,
    LogFormat,
    Part,
    Result,
    call_of,
    fields_of,
    first,
    listed,
    role_of,
    system_entry,
)
from misstep.types.messages import TOOL


class Chat(LogFormat):
    name = "OpenAI chat, trajectories with a reward"

    def request(self, record: Fields) -> list[Any] | None:
        messages = decoded(first(record, "messages", "traj", "trajectory"))
        return [*system_entry(record.get("system")), *messages] if isinstance(messages, list) else None

    def reply(self, response: Fields) -> list[Any] | None:
        if choices := listed(response.get("choices")):
            return listed(fields_of(choices[0]).get("message"))
        return [response] if "role" in response and "messages" not in response else None

    def tools(self, request: Fields) -> list[Any] | None:
        tools = decoded(request.get("tools") or request.get("functions"))
        return tools if isinstance(tools, list) else None

    def entry(self, fields: Fields) -> Entry | None:
        if "role" not in fields:
            return None
        if (role := role_of(fields["role"])) == TOOL:
            is_error = fields.get("is_error", fields.get("status") == "error" or None)
            return Entry(
                TOOL,
                [Result(fields.get("tool_call_id"), fields.get("content"), fields.get("name"), is_error)],
            )
        calls = decoded(fields.get("tool_calls") or listed(fields.get("function_call") or None))
        if not isinstance(calls, list):
            raise ValueError("`tool_calls` is not a list")
        content = listed(fields.get("content") or fields.get("refusal"))
        return Entry(role, [*content, *map(call_of, calls)], fields.get("usage"))

    def part(self, fields: Fields) -> Part | None:
        kind = fields.get("type", "text" if "text" in fields else "")
        if kind in ("text", "input_text", "output_text", "refusal"):
            text = first(fields, "text", "value", "content", "refusal") or ""
            return text if isinstance(text, str) else None
        if kind == "tool_call":
            return call_of(fields.get("value", fields), fields.get("id"))
        return LEFT_OUT if kind == "reasoning" else None
