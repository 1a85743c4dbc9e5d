"""Shadow mode's proxy. It passes each request to the user's present model, and a copy to the watcher."""

import asyncio
from collections.abc import AsyncIterator

import httpx2
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from misstep.core.errors import UserError, describe
from misstep.serve.apis import APIS
from misstep.serve.pair import Runtime
from misstep.serve.watcher import Watcher
from misstep.serve.wire import Refusal

HOP_HEADERS = {
    b"connection",
    b"keep-alive",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
    b"proxy-authorization",
}
REPLY_BYTES = 16
"""A stream may be this many times the limit on a request and still be watched, as each token has an event."""


class Shadow:
    def __init__(self, runtime: Runtime, url: str) -> None:
        base = upstream(url)
        # The client decides how long to wait.
        self._client = httpx2.AsyncClient(
            base_url=base, timeout=httpx2.Timeout(None, connect=30), limits=httpx2.Limits()
        )
        self._watcher, self._most_bytes = Watcher(runtime), runtime.config.serve.max_body_bytes

    async def pass_on(self, request: Request) -> Response:
        sent, received = bytearray(), bytearray()

        async def copying(chunks: AsyncIterator[bytes], copy: bytearray, most: int) -> AsyncIterator[bytes]:
            async for chunk in chunks:
                copy += chunk if len(copy) <= most else b""
                yield chunk

        path = request.scope["raw_path"].decode("latin-1").removeprefix("/v1/")
        headers = [
            pair for pair in request.headers.raw if pair[0] not in {*HOP_HEADERS, b"host", b"accept-encoding"}
        ]
        has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
        outgoing = httpx2.Request(
            request.method,
            self._client.base_url.copy_with(
                path=self._client.base_url.path + path, query=request.url.query.encode() or None
            ),
            headers=headers,
            content=copying(request.stream(), sent, self._most_bytes) if has_body else None,
            extensions={"timeout": self._client.timeout.as_dict()},
        )
        try:
            reply = await self._client.send(outgoing, stream=True)
        except httpx2.HTTPError as error:
            raise Refusal(502, f"The model behind --shadow did not answer ({describe(error)}).") from None

        async def relay() -> AsyncIterator[bytes]:
            try:
                async for chunk in copying(reply.aiter_bytes(), received, REPLY_BYTES * self._most_bytes):
                    yield chunk
            finally:  # A client may leave as soon as it has read the last event.
                api = APIS.get(request.url.path)
                if api and reply.is_success and request.method == "POST" and len(sent) <= self._most_bytes:
                    self._watcher.see(api, bytes(sent), bytes(received))
                await asyncio.shield(reply.aclose())

        response = StreamingResponse(relay(), reply.status_code)
        dropped = {*HOP_HEADERS, b"content-length", b"content-encoding", b"date", b"server"}
        response.raw_headers = [
            (name.lower(), value) for name, value in reply.headers.raw if name.lower() not in dropped
        ]
        return response

    async def close(self) -> None:
        await self._client.aclose()
        await asyncio.to_thread(self._watcher.close)


def upstream(url: str) -> httpx2.URL:
    """Return the base URL. A bare host, as Anthropic's clients take it, gets /v1."""
    try:
        base = httpx2.URL(url)
    except httpx2.InvalidURL:
        base = httpx2.URL()
    if base.scheme not in ("http", "https") or not base.host:
        raise UserError(
            "--shadow is not a URL. Give your model's base URL, such as https://api.openai.com/v1."
        )
    return base.copy_with(path=f"{base.path.rstrip('/') or '/v1'}/")
