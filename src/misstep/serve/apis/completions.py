"""OpenAI's chat completions."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from misstep.core import limits
from misstep.core.values import as_json
from misstep.serve.apis.base import Json, Stops, conversation, extras, openai_choice, refuse_any, schema_in
from misstep.serve.asked import Asked, Reply
from misstep.serve.wire import Refusal, validated


class Body(BaseModel):
    model: str
    messages: list[Json] = Field(min_length=1)
    tools: list[Json] | None = Field(default=None, max_length=limits.TOOLS)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    n: Literal[1] | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | Stops | None = None


class Completions:
    def __init__(self, body: Any) -> None:
        given = validated(Body, body)
        refuse_any(body, "logprobs", "logit_bias", "audio", "web_search_options", "functions")
        self.asked = Asked(
            given.model,
            conversation("messages", {"messages": given.messages, "tools": given.tools}, ["function"]),
            openai_choice(given.tool_choice),
            is_parallel=given.parallel_tool_calls is not False,
            schema=schema_in(given.response_format, "response_format"),
            max_tokens=given.max_completion_tokens or given.max_tokens,
            stops=[*filter(None, given.stop if isinstance(given.stop, list) else [given.stop])],
            temperature=given.temperature or 0,
            streams=bool(given.stream),
        )
        self._sends_usage = (given.stream_options or {}).get("include_usage")
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": given.model,
        }

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
        message |= {"content": None, "refusal": reply.text} if reply.is_refusal else {}
        message |= {"tool_calls": _calls(reply)} if reply.calls else {}
        choice = {"index": 0, "message": message, "finish_reason": _ending(reply)}
        return (
            self._head
            | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
            | extras(reply)
        )

    def begin(self) -> Iterator[Json]:
        yield self._chunk({"role": "assistant"})

    def words(self, text: str) -> Iterator[Json]:
        yield self._chunk({"content": text})

    def end(self, reply: Reply) -> Iterator[Json | str]:
        if reply.is_refusal:
            yield self._chunk({"refusal": reply.text})
        for index, call in enumerate(_calls(reply)):
            yield self._chunk({"tool_calls": [call | {"index": index}]})
        yield self._chunk({}, _ending(reply)) | extras(reply)
        if self._sends_usage:
            yield self._chunk({}) | {"choices": [], "usage": _usage(reply)}
        yield "[DONE]"

    def failure(self, refusal: Refusal) -> Json:
        return refusal.for_openai()

    @staticmethod
    def joined(events: list[Json]) -> Json:
        choices = (choice for event in events for choice in event.get("choices") or ())
        deltas = [choice.get("delta") or {} for choice in choices if not choice.get("index")]
        calls: defaultdict[int, Json] = defaultdict(lambda: {"id": "", "name": "", "arguments": ""})
        for piece in (piece for delta in deltas for piece in delta.get("tool_calls") or ()):
            call, function = calls[piece.get("index", 0)], piece.get("function") or {}
            call |= {"id": piece.get("id") or call["id"], "name": function.get("name") or call["name"]}
            call["arguments"] += function.get("arguments") or ""
        text = "".join(delta.get("content") or delta.get("refusal") or "" for delta in deltas)
        message = {"role": "assistant", "content": text, "tool_calls": [*calls.values()]}
        return {"choices": [{"message": message}], "usage": events[-1].get("usage")}

    def _chunk(self, delta: Json, ending: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": ending}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}


def _calls(reply: Reply) -> list[Json]:
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": as_json(call.arguments)},
        }
        for call in reply.calls
    ]


def _ending(reply: Reply) -> str:
    return "tool_calls" if reply.calls else "length" if reply.cut else "stop"


def _usage(reply: Reply) -> Json:
    read, written = reply.tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
