"""Replies and errors in OpenAI's shapes."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from misstep.serve.chat import ChatRequest, Reply

KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def response(self) -> Response:
        kind = KINDS.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return as_response({"error": error}, self.status, {"Retry-After": "1"} if self.status == 429 else {})


def as_response(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return the data as JSON in ASCII, so that half a character from a client cannot break it."""
    return Response(json.dumps(data), status, headers, "application/json")


def completion(request: ChatRequest, reply: Reply) -> Response:
    read, written = reply.tokens
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": request.model}
    ending = "tool_calls" if reply.tool_calls else "length" if reply.cut else "stop"
    extra = {"misstep": reply.about} if reply.about else {}
    message: dict[str, Any] = {"role": "assistant", "content": reply.content}
    if not request.stream:
        message |= {"tool_calls": reply.tool_calls} if reply.tool_calls else {}
        choice = {"index": 0, "message": message, "finish_reason": ending}
        return as_response(head | {"object": "chat.completion", "choices": [choice], "usage": usage} | extra)

    def chunks() -> Iterator[dict[str, Any]]:
        calls = ({"tool_calls": [call | {"index": n}]} for n, call in enumerate(reply.tool_calls))
        for delta in (message, *calls):
            yield {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield {"choices": [{"index": 0, "delta": {}, "finish_reason": ending}]} | extra
        if (request.stream_options or {}).get("include_usage"):
            yield {"choices": [], "usage": usage}

    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks()]
    lines = [f"data: {event}\n\n" for event in [*events, "[DONE]"]]
    return StreamingResponse(iter(["".join(lines)]), media_type="text/event-stream")
