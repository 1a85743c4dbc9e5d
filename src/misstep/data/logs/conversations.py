"""A logged record as a conversation, in whichever format. What cannot be read raises ValueError."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from misstep.core import limits
from misstep.core.values import as_json, one_line
from misstep.data.literals import decoded
from misstep.data.logs import hermes
from misstep.data.logs.anthropic import Anthropic
from misstep.data.logs.bedrock import Bedrock
from misstep.data.logs.chat import Chat
from misstep.data.logs.format import (
    Entry,
    Fields,
    LogFormat,
    Part,
    Result,
    Unread,
    fields_of,
    first,
    listed,
    plan_name,
)
from misstep.data.logs.gemini import Gemini
from misstep.data.logs.labels import score_of, session_of, setup_of
from misstep.data.logs.langchain import LangChain
from misstep.data.logs.langfuse import Langfuse
from misstep.data.logs.otel import OpenTelemetry
from misstep.data.logs.pydantic_ai import PydanticAi
from misstep.data.logs.responses import Responses
from misstep.data.logs.sharegpt import ShareGpt
from misstep.types.messages import ASSISTANT, TOOL, USER, Message, Status, ToolCall
from misstep.types.tools import Tool

FORMATS: tuple[LogFormat, ...] = (
    PydanticAi(),
    LangChain(),
    ShareGpt(),
    Gemini(),
    Bedrock(),
    OpenTelemetry(),
    Langfuse(),
    Anthropic(),
    Responses(),
    Chat(),
)
"""The more particular a format's marks, the sooner it is asked."""
KNOWN = ", ".join([*(known.name for known in reversed(FORMATS)), hermes.NAME])
MEDIA = ("image", "image_url", "input_image", "input_audio", "audio", "document", "file", "input_file")
READ = (
    "prompt_tokens",
    "input_tokens",
    "prompt_token_count",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)


@dataclass(slots=True)
class Conversation:
    messages: list[Message] = field(default_factory=list)
    """A tool message still has its result as `text`, and a `status` only where the log marked one."""
    tools: list[Any] = field(default_factory=list)
    """The tools are kept as they were logged."""
    score: float | None = None
    session: str = ""
    setup: Fields = field(default_factory=dict)
    unread: Counter[str] = field(default_factory=Counter)
    """This counts what was left out for not being understood, by its kind."""
    later_results: list[Message] = field(default_factory=list)
    """These answer the last message's calls. No request of this record's held them."""


def read_conversations(value: Any) -> list[Conversation]:
    """Read a log's record. A trace gives a conversation for each of its model calls."""
    record = _record(value)
    talks = [_read(request) for request in _ask("requests", record) or [record]]
    for talk in talks:
        talk.tools = talk.tools or hermes.tools_in(talk.messages)
        talk.messages = [*hermes.untagged(talk.messages)]
    return talks


def read_conversation(value: Any) -> Conversation:
    """Read a request's body or a list of messages. Tags in their text stay text."""
    return _read(_record(value))


def read_whole(value: Any) -> Conversation:
    """Read as `read_conversation` does, but raise ValueError rather than leave anything out."""
    if (talk := read_conversation(value)).unread:
        raise ValueError(f"`{next(iter(talk.unread))}` is not supported, but only text and function calls")
    return talk


def is_entry(fields: Fields) -> bool:
    """Return whether a record is one message or item, and no conversation."""
    try:
        return _ask("request", fields) is None and _ask("entry", fields) is not None
    except ValueError:  # It is one, and its conversation will be refused for it.
        return True


def read_tool(value: Any) -> Tool | None:
    """Read a logged tool, or return None for a provider's built-in tool, which has no schema."""
    fields = fields_of(value)
    fields = fields_of(fields.get("function", fields))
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


def _record(value: Any) -> Fields:
    return fields_of({"messages": value} if isinstance(value, list) else value)


def _ask(hook: str, fields: Fields) -> Any:
    for known in FORMATS:
        if (answer := getattr(known, hook)(fields)) is not None:
            return answer
    return None


def _read(record: Fields) -> Conversation:
    request = record
    for key in ("request", "body"):
        request = fields_of(request[key]) if key in request and _ask("request", request) is None else request
    if (entries := _ask("request", request)) is None:
        raise ValueError("no list of `messages`, and no other form that is known")
    if len(entries) > limits.MESSAGES:
        raise ValueError(f"more than {limits.MESSAGES:,} messages")
    response = fields_of(record.get("response", record))
    response = fields_of(response.get("body", response))
    talk = Conversation(tools=_ask("tools", request) or [], session=session_of(request | record))
    talk.setup = setup_of(request | record)
    if len(talk.tools) > limits.TOOLS:
        raise ValueError(f"more than {limits.TOOLS:,} tools")
    for entry in [*entries, *(_ask("reply", response) or ())]:
        _add(talk, entry)
    if not any(message.role == USER for message in talk.messages):
        raise ValueError(
            "no message from the user" + "".join(f", but for `{kind}`" for kind in [*talk.unread][:1])
        )
    if (last := talk.messages[-1]).role == ASSISTANT:
        last.usage = _usage(first(record | response, "usage", "usage_metadata")) or last.usage
    later = _parts(listed(record.get("later_results")), talk)
    talk.later_results = [_result(part, talk) for part in later if isinstance(part, Result)]
    try:
        talk.score = score_of(record)
    except ValueError:
        talk.unread["a label that is not true, false or a number up to 1"] += 1
    return talk


def _add(talk: Conversation, logged: Any) -> None:
    """Add an entry. Several formats put results into a user's, and each becomes its own message."""
    entry = logged if isinstance(logged, Entry) else _ask("entry", fields := fields_of(logged))
    if entry is None:
        if "type" not in fields:
            raise ValueError("a message with no `role`")
        entry = Entry(USER, [Unread(_kind(fields))])
    parts, messages = _parts(entry.parts, talk), talk.messages
    text = "\n".join(part for part in parts if isinstance(part, str) and part)
    calls = [part for part in parts if isinstance(part, ToolCall)]
    results = [_result(part, talk) for part in parts if isinstance(part, Result)]
    messages += [part for part in parts if isinstance(part, Message)]
    if entry.role != ASSISTANT:
        messages += results + [Message(entry.role, text)] * bool(text.strip())
        talk.unread.update(["a call that is not the assistant's"] * len(calls))
    elif entry.joins and messages and messages[-1].role == ASSISTANT:
        messages[-1].calls += calls
    else:
        messages += [Message(ASSISTANT, text, calls, usage=_usage(entry.usage)), *results]


def _parts(logged: Iterable[Any], talk: Conversation) -> list[Part]:
    parts = [*map(_part, logged)]
    talk.unread.update(one_line(part.kind[:40]) for part in parts if isinstance(part, Unread))
    return parts


def _part(logged: Any) -> Part:
    if isinstance(logged, Part):
        return logged
    if not isinstance(logged, dict):
        return Unread("a nested list") if isinstance(logged, list) else "" if logged is None else str(logged)
    return Unread(_kind(fields)) if (part := _ask("part", fields := fields_of(logged))) is None else part


def _kind(fields: Fields) -> str:
    return str(first(fields, "type", "kind") or next(iter(fields), "an empty part"))


def _result(result: Result, talk: Conversation) -> Message:
    content = result.content
    if isinstance(content, list) and content and all(map(_is_content, content)):
        content = "\n".join(part for part in _parts(content, talk) if isinstance(part, str))
    text = "" if content is None else content if isinstance(content, str) else as_json(content)
    name = plan_name(result.name) if result.name and isinstance(result.name, str) else ""
    status = None if result.is_error is None else Status.ERROR if result.is_error else Status.OK
    return Message(TOOL, text, [], str(result.call_id or ""), name, status)


def _is_content(item: Any) -> bool:
    """Tell a content part from a row of a tool's own data, which may have a `type` too."""
    if not isinstance(item, dict) or item.get("type") not in (*MEDIA, "text", "input_text", "output_text"):
        return False
    return len(item) == 1 or bool(
        item.keys() & {"text", "value", "source", "data", "url", "base64", "file_id", "file_data", *MEDIA}
    )


def _usage(value: Any) -> tuple[int, int] | None:
    counts = {key: n for key, n in fields_of(value).items() if isinstance(n, int) and 0 <= n < 2**31}
    written = first(counts, "completion_tokens", "output_tokens", "candidates_token_count")
    return None if written is None else (sum(counts.get(key, 0) for key in READ), written)
