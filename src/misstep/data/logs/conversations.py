"""OpenAI's and Anthropic's messages, in one form. What cannot be read raises ValueError with the reason."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from misstep.core import limits
from misstep.core.values import as_data, as_json
from misstep.types.messages import ASSISTANT, SYSTEM, TOOL, USER, Message, Status, ToolCall
from misstep.types.tools import ENDINGS, Tool

ROLES = {"system": SYSTEM, "developer": SYSTEM, "user": USER, "human": USER, "assistant": ASSISTANT}
ROLES |= {"ai": ASSISTANT, "tool": TOOL, "function": TOOL}
UNSEEN = ("thinking", "redacted_thinking", "reasoning")


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    """A tool message still has its result as `text`, and a `status` only where the log marked one."""
    tools: list[Any] = field(default_factory=list)
    """The tools are kept as they were logged."""
    success: bool | None = None


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and "messages" not in value


def read_conversation(value: Any) -> Conversation:
    line = _folded({"messages": value} if isinstance(value, list) else value)
    request = line
    for key in ("request", "body"):
        request = _folded(request[key]) if "messages" not in request and key in request else request
    if not isinstance(messages := decoded(request.get("messages")), list):
        raise ValueError("no list of `messages`")
    if len(messages) > limits.MESSAGES:
        raise ValueError(f"more than {limits.MESSAGES:,} messages")
    parsed = [part for message in messages for part in read_message(message)]
    response = _folded(line.get("response", line))
    response = _folded(response.get("body", response))
    choices = response.get("choices")
    reply = _folded(choices[0]).get("message") if isinstance(choices, list) and choices else response
    parsed += read_message(reply) if is_message(reply) else []
    if parsed and parsed[-1].role == ASSISTANT:
        parsed[-1].usage = _usage(response.get("usage") or line.get("usage")) or parsed[-1].usage
    if not any(message.role == USER for message in parsed):
        raise ValueError("no message from the user")
    tools = decoded(request.get("tools") or request.get("functions"))
    if isinstance(tools, list) and len(tools) > limits.TOOLS:
        raise ValueError(f"more than {limits.TOOLS:,} tools")
    success = line.get("success", _folded(line.get("metadata")).get("success"))
    label = bool(success) if success in (0, 1) else None
    return Conversation(parsed, tools if isinstance(tools, list) else [], label)


def read_message(value: Any) -> list[Message]:
    """Read one logged message. Anthropic puts results into a user's, and each becomes its own message."""
    fields = _folded(value)
    if not (role := ROLES.get(str(fields.get("role")).lower())):
        raise ValueError("a message whose `role` is not user, assistant, tool or system")
    content = fields.get("content")
    if role == TOOL:
        return [_result(fields, fields.get("tool_call_id"), content)]
    parts = content if isinstance(content, list) else [content]
    blocks = [part for part in parts if isinstance(part, dict)]
    results = [_result(b, b.get("tool_use_id"), b.get("content")) for b in blocks if _is(b, "tool_result")]
    text = _text([part for part in parts if not (_is(part, "tool_result") or _is(part, "tool_use"))])
    if role != ASSISTANT:
        return results + ([Message(role, text)] if text.strip() else [])
    listed = fields.get("tool_calls") or ([fields["function_call"]] if fields.get("function_call") else [])
    if not isinstance(listed := decoded(listed), list):
        raise ValueError("`tool_calls` is not a list")
    calls = [_call(call) for call in [*listed, *(block for block in blocks if _is(block, "tool_use"))]]
    return [Message(role, text, calls, usage=_usage(fields.get("usage"))), *results]


def read_tool(value: Any) -> Tool | None:
    """Read a logged tool, or return None for a provider's built-in tool, which has no schema."""
    fields = _folded(value)
    fields = _folded(fields.get("function", fields))
    schema = decoded(fields.get("parameters") or fields.get("input_schema") or {})
    if not (isinstance(fields.get("name"), str) and isinstance(schema, dict)):
        return None
    properties, required = schema.get("properties"), schema.get("required")
    properties = properties if isinstance(properties, dict) else {}
    schema = schema | {
        "properties": {name: about if isinstance(about, dict) else {} for name, about in properties.items()},
        "required": [name for name in properties if isinstance(required, list) and name in required],
    }
    return Tool(
        name=plan_name(fields["name"]), description=str(fields.get("description") or ""), parameters=schema
    )


def plan_name(name: str) -> str:
    """Return the nearest name to the tool's that a plan can write."""
    name = re.sub(r"[^\w.\-/]", "_", name)
    return name if re.match(r"\d*[A-Za-z_]", name) and name not in ENDINGS else f"tool_{name}"


def decoded(value: Any) -> Any:
    """Decode an object or list that is stored as JSON text, as loggers often do."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            limits.check_json(value)
            parsed = json.loads(value, strict=False, parse_constant=str)
            limits.check_size(parsed)
            return as_data(parsed) if "\\ud" in value or "\\uD" in value else parsed
    return value


def _call(value: Any) -> ToolCall:
    outer = _folded(value)
    function = _folded(outer.get("function", outer))
    if not function.get("name") or not isinstance(function["name"], str):
        raise ValueError("a tool call with no name")
    arguments = decoded(
        next((function[key] for key in ("arguments", "input", "args") if function.get(key)), {})
    )
    arguments = arguments if isinstance(arguments, dict | str) else as_json(arguments)
    return ToolCall(str(outer.get("id") or ""), plan_name(function["name"]), arguments)


def _result(fields: dict[str, Any], call_id: Any, content: Any) -> Message:
    flag = fields.get("is_error", True if fields.get("status") == "error" else None)
    is_parts = isinstance(content, list) and content and all(_is_part(part) for part in content)
    text = _text(content) if is_parts else content if isinstance(content, str) else as_json(content)
    name = plan_name(fields["name"]) if fields.get("name") and isinstance(fields["name"], str) else ""
    return Message(
        TOOL,
        "" if content is None else text,
        [],
        str(call_id or ""),
        name,
        None if flag is None else Status.ERROR if flag else Status.OK,
    )


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "image", "image_url", "document")


def _is(part: Any, kind: str) -> bool:
    """Return whether a content part is of this kind or one of its variants, such as `mcp_tool_use`."""
    return isinstance(part, dict) and str(part.get("type")).endswith(kind)


def _text(parts: list[Any]) -> str:
    return "\n".join(
        str(part.get("text", f"[{part.get('type')}]") or "") if isinstance(part, dict) else str(part)
        for part in parts
        if part is not None and not (isinstance(part, dict) and part.get("type") in UNSEEN)
    )


def _usage(value: Any) -> tuple[int, int] | None:
    counts = {key: n for key, n in _folded(value).items() if isinstance(n, int) and 0 <= n < 2**31}
    read = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    written = counts.get("completion_tokens", counts.get("output_tokens"))
    return None if written is None else (sum(counts.get(key, 0) for key in read), written)


def _folded(value: Any) -> dict[str, Any]:
    value = decoded(value)
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
