"""OpenAI's Responses API, without its stored state."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from misstep.core import limits
from misstep.core.values import as_json
from misstep.serve.apis.base import Json, Stops, conversation, extras, openai_choice, refuse_any, schema_in
from misstep.serve.asked import Asked, Reply
from misstep.serve.wire import Refusal, unsupported, validated

STORED = ("previous_response_id", "conversation")


class Text(BaseModel):
    format: Json | None = None


class Body(BaseModel):
    model: str
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] | None = Field(default=None, max_length=limits.TOOLS)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    stream: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    max_output_tokens: PositiveInt | None = None
    stop: str | Stops | None = None


class Responses:
    def __init__(self, body: Any) -> None:
        given = validated(Body, body)
        for key in filter(body.get, STORED):
            raise unsupported(key, "Send the whole conversation as `input`")
        refuse_any(body, "background", "prompt", "top_logprobs")
        self.asked = Asked(
            given.model,
            conversation(
                "input", given.model_dump(include={"model", "input", "instructions", "tools"}), ["function"]
            ),
            openai_choice(given.tool_choice),
            is_parallel=given.parallel_tool_calls is not False,
            schema=schema_in((given.text or Text()).format, "text.format"),
            max_tokens=given.max_output_tokens,
            stops=[*filter(None, given.stop if isinstance(given.stop, list) else [given.stop])],
            temperature=given.temperature or 0,
            streams=bool(given.stream),
        )
        key, self._numbers, self._has_begun = secrets.token_hex(12), count(), False
        self._head = given.model_dump(
            include={"model", "instructions", "temperature", "max_output_tokens"}
        ) | {
            "id": f"resp_{key}",
            "object": "response",
            "created_at": int(time.time()),
            "tools": given.tools or [],
            "tool_choice": given.tool_choice or "auto",
            "parallel_tool_calls": self.asked.is_parallel,
            "store": False,
            "error": None,
        }
        self._message = {"id": f"msg_{key}", "type": "message", "role": "assistant"}
        self._place = {"item_id": f"msg_{key}", "output_index": 0, "content_index": 0}

    def whole(self, reply: Reply) -> Json:
        (read, written), status = reply.tokens, "incomplete" if reply.cut else "completed"
        message = self._message | {"status": status, "content": [_part(reply.text, reply.is_refusal)]}
        calls = [
            {"id": f"fc_{call.id[-24:]}", "type": "function_call", "status": "completed", "call_id": call.id}
            | {"name": call.name, "arguments": as_json(call.arguments)}
            for call in reply.calls
        ]
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        details = {
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        return (
            self._head
            | extras(reply)
            | {
                "status": status,
                "incomplete_details": {"reason": "max_output_tokens"} if reply.cut else None,
                "output": [message] * bool(reply.text or not calls) + calls,
                "usage": usage | details,
            }
        )

    def begin(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._head | {"status": "in_progress", "output": []})

    def words(self, text: str) -> Iterator[Json]:
        yield from self._open(False)
        yield self._event("output_text.delta", **self._place, delta=text, logprobs=[])

    def end(self, reply: Reply) -> Iterator[Json | str]:
        response = self.whole(reply)
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                yield from self._close(reply)
            else:
                place = {"item_id": item["id"], "output_index": index}
                yield self._event(
                    "output_item.added",
                    output_index=index,
                    item=item | {"arguments": "", "status": "in_progress"},
                )
                yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
                yield self._event(
                    "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
                )
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> Json:
        error = {"code": "server_error", "message": str(refusal)}
        return self._event("failed", response=self._head | {"status": "failed", "output": [], "error": error})

    @staticmethod
    def joined(events: list[Json]) -> Json:
        return next(event["response"] for event in reversed(events) if "response" in event)

    def _open(self, is_refusal: bool) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun, item = True, self._message | {"status": "in_progress", "content": []}
            yield self._event("output_item.added", output_index=0, item=item)
            yield self._event("content_part.added", **self._place, part=_part("", is_refusal))

    def _close(self, reply: Reply) -> Iterator[Json]:
        yield from self._open(reply.is_refusal)
        if reply.is_refusal:
            yield self._event("refusal.delta", **self._place, delta=reply.text)
            yield self._event("refusal.done", **self._place, refusal=reply.text)
        else:
            yield self._event("output_text.done", **self._place, text=reply.text, logprobs=[])
        yield self._event("content_part.done", **self._place, part=_part(reply.text, reply.is_refusal))

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields


def _part(text: str, is_refusal: bool) -> Json:
    return (
        {"type": "refusal", "refusal": text}
        if is_refusal
        else {"type": "output_text", "text": text, "annotations": []}
    )
