"""Bodies and errors, as they go over HTTP."""

import json
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ValidationError

from misstep.core import limits
from misstep.core.values import as_data, shorten

Body = TypeVar("Body", bound=BaseModel)
KINDS = {401: "authentication_error", 429: "rate_limit_error"}
ANTHROPIC_KINDS = KINDS | {403: "permission_error", 404: "not_found_error", 413: "request_too_large"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = (
            "api_error" if self.status >= 500 else ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        )
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": str(self)} | details}

    def response(self, request: Request) -> Response:
        is_anthropic = "anthropic-version" in request.headers or request.url.path.startswith("/v1/messages")
        error = self.for_anthropic() if is_anthropic else self.for_openai()
        return as_response(error, self.status, {"Retry-After": "1"} if self.status == 429 else {})


def unsupported(param: str, instead: str = "Leave it out") -> Refusal:
    return Refusal(400, f"`{param}` is not supported. {instead}.", "unsupported_parameter", param)


def as_response(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return the data as JSON in ASCII, so that half a character from a client cannot break it."""
    return Response(json.dumps(data), status, headers, "application/json")


async def read_body(request: Request, most_bytes: int) -> Any:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > most_bytes:
            raise Refusal(
                413, f"The body is over {most_bytes:,} bytes. Shorten it, or raise `serve.max_body_bytes`."
            )
    return parsed(data)


def parsed(data: bytes | bytearray) -> Any:
    try:
        limits.check_json(text := data.decode("utf-8-sig"))
        limits.check_size(value := json.loads(text))
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body cannot be read as JSON ({shorten(str(error), 100)}).") from None
    return as_data(value)


def validated(form: type[Body], value: Any) -> Body:
    try:
        return form.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])) or None
        raise Refusal(400, f"`{param or 'body'}`: {first['msg']}.", param=param) from None
