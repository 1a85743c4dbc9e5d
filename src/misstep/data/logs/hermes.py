"""Calls and results that are written in a message's text, between the tags that Hermes and Qwen use."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from misstep.core.values import as_json
from misstep.data.literals import decoded, printed
from misstep.data.logs.format import call_of, listed, plan_name
from misstep.types.messages import ASSISTANT, SYSTEM, TOOL, USER, Message, ToolCall

NAME = "Hermes tags"


def untagged(messages: list[Message]) -> Iterator[Message]:
    is_awaited = False
    for message in messages:
        if message.role == ASSISTANT:
            words, _ = _split(message.text, "think")
            words, calls = (words, []) if message.calls else _split(words, "tool_call")
            message = replace(message, text=words, calls=message.calls or [*map(_call, calls)])
            is_awaited = bool(message.calls)
        elif is_awaited and message.role in (TOOL, USER):
            words, results = _split(message.text, "tool_response")
            if results and not words:
                yield from (_result(message, text, len(results) == 1) for text in results)
                continue
        yield message


def tools_in(messages: list[Message]) -> list[Any]:
    """Return the tools that a system prompt lists, as an array or one to a line."""
    blocks = (block for m in messages if m.role == SYSTEM for block in _split(m.text, "tools")[1])
    parsed = (_value(block) for block in blocks)
    lines = (
        [*map(_value, value.splitlines())] if isinstance(value, str) else listed(value) for value in parsed
    )
    return [tool for tools in lines for tool in tools if isinstance(tool, dict)]


def _split(text: str, tag: str) -> tuple[str, list[str]]:
    """Return the text outside these tags, and each one's content. The last may have been cut off."""
    before, *rest = text.split(f"<{tag}>")
    pairs = [chunk.partition(f"</{tag}>") for chunk in rest]
    outside = "".join([before, *(after for _, _, after in pairs)]).strip() if pairs else text
    return outside, [inside.strip() for inside, _, _ in pairs]


def _value(text: str) -> Any:
    return printed(text) if (value := decoded(text)) is text else value


def _call(text: str) -> ToolCall:
    with suppress(ValueError):
        return call_of(_value(text))
    return ToolCall("", "unknown", text)


def _result(message: Message, text: str, is_alone: bool) -> Message:
    value, name = _value(text), message.name
    if isinstance(value, dict) and value.keys() - {"tool_call_id"} == {"name", "content"}:
        name, content = plan_name(str(value["name"])), value["content"]
        text = content if isinstance(content, str) else as_json(content)
    return Message(TOOL, text, [], message.call_id * is_alone, name, message.status if is_alone else None)
