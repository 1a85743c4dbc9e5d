"""Anthropic's Messages API."""

import secrets
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from misstep.core import limits
from misstep.core.values import as_json
from misstep.serve.apis.base import Json, Stops, conversation, extras, refuse_any, schema_in
from misstep.serve.asked import Asked, Reply, ToolChoice
from misstep.serve.wire import Refusal, validated


class Choice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Output(BaseModel):
    format: Json | None = None


class Body(BaseModel):
    model: str
    messages: list[Json] = Field(min_length=1)
    max_tokens: PositiveInt
    system: str | list[Json] | None = None
    tools: list[Json] | None = Field(default=None, max_length=limits.TOOLS)
    tool_choice: Choice | None = None
    output_config: Output | None = None
    output_format: Json | None = None
    stream: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=1)
    stop_sequences: Stops | None = None


class Messages:
    def __init__(self, body: Any) -> None:
        given = validated(Body, body)
        if body.get("thread"):  # At this code, the SDK's tool runner goes on with whole conversations.
            message = "`thread` is not supported. Send the whole conversation as `messages`."
            raise Refusal(400, message, "thread_unsupported_request")
        refuse_any(body, "mcp_servers", "container")
        choice, output = given.tool_choice or Choice(), given.output_config or Output()
        self.asked = Asked(
            given.model,
            conversation(
                "messages", given.model_dump(include={"messages", "system", "tools"}), [None, "custom"]
            ),
            ToolChoice({"tool": [choice.name], "none": []}.get(choice.type), choice.type in ("any", "tool")),
            is_parallel=not choice.disable_parallel_tool_use,
            schema=schema_in(output.format or given.output_format, "output_config.format"),
            max_tokens=given.max_tokens,
            stops=given.stop_sequences or (),
            temperature=given.temperature or 0,
            streams=bool(given.stream),
        )
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": given.model,
        }
        self._has_begun = False

    def whole(self, reply: Reply) -> Json:
        calls = [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in reply.calls]
        text = [{"type": "text", "text": reply.text}] * bool(reply.text)
        return (
            self._head | {"content": [*text, *calls], "usage": _usage(reply)} | _ending(reply) | extras(reply)
        )

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole(Reply()) | {"stop_reason": None}}

    def words(self, text: str) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}

    def end(self, reply: Reply) -> Iterator[Json | str]:
        if reply.is_refusal:
            yield from self.words(reply.text)
        for index, block in enumerate(self.whole(reply)["content"]):
            if block["type"] == "tool_use":
                delta = {"type": "input_json_delta", "partial_json": as_json(block["input"])}
                yield {"type": "content_block_start", "index": index, "content_block": block | {"input": {}}}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)} | extras(reply)
        yield {"type": "message_stop"}

    def failure(self, refusal: Refusal) -> Json:
        return refusal.for_anthropic()

    @staticmethod
    def joined(events: list[Json]) -> Json:
        blocks: dict[int, Json] = {}
        usage: Json = {}
        for event in events:
            usage |= {key: n for key, n in (event.get("message", event).get("usage") or {}).items() if n}
            if event["type"] == "content_block_start":
                blocks[event["index"]] = event["content_block"]
            elif event["type"] == "content_block_delta":
                block = blocks[event["index"]]
                for key, piece in (("text", "text"), ("input", "partial_json")):
                    if event["delta"].get(piece):
                        block[key] = (block.get(key) or "") + event["delta"][piece]
        return {"role": "assistant", "content": [*blocks.values()], "usage": usage}


def _ending(reply: Reply) -> Json:
    reasons = {
        "tool_use": reply.calls,
        "refusal": reply.is_refusal,
        "stop_sequence": reply.stop,
        "max_tokens": reply.cut,
    }
    reason = next((reason for reason, holds in reasons.items() if holds), "end_turn")
    return {"stop_reason": reason, "stop_sequence": reply.stop if reason == "stop_sequence" else None}


def _usage(reply: Reply) -> Json:
    return dict(zip(("input_tokens", "output_tokens"), reply.tokens, strict=True))
