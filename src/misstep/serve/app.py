"""The HTTP routes, and the limits in front of them."""

import asyncio
import hmac
import ipaddress
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from misstep.core.errors import UserError
from misstep.core.values import shorten
from misstep.serve.apis import APIS
from misstep.serve.apis.base import Api
from misstep.serve.asked import Reply
from misstep.serve.chat import AGENT, answer
from misstep.serve.journal import Answer, Journal, Submission
from misstep.serve.pair import Runtime
from misstep.serve.shadow import Shadow
from misstep.serve.webhooks import check_allowed
from misstep.serve.wire import Body, Refusal, as_response, read_body, validated
from misstep.serve.worker import Worker
from misstep.types.protocols import Unavailable

GONE = 499
Handler = Callable[[Request], Awaitable[Response]]
log = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def create_app(
    runtime: Runtime, key: str = "", worker: Worker | None = None, shadow: Shadow | None = None
) -> FastAPI:
    @asynccontextmanager
    async def working(app: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(worker.run()) if worker and runtime.config.serve.workers else None
        yield
        if shadow:
            await shadow.close()
        if worker and task:
            worker.stop()
            await task

    app, routes = (
        FastAPI(lifespan=working, openapi_url=None),
        _Routes(runtime, key, worker.journal if worker else None),
    )
    own: list[tuple[str, str, Handler]] = [
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name}", routes.models),
        *(("POST", path, routes.chat) for path in APIS),
        ("POST", "/v1/jobs", routes.submit),
        ("GET", "/v1/jobs/{id}", routes.poll),
        ("POST", "/v1/jobs/{id}/cancel", routes.cancel),
        ("POST", "/v1/jobs/{id}/answer", routes.answer),
    ]
    for methods, path, handler in (
        ("GET", "/health", routes.health),
        ("GET", "/metrics", routes.metrics),
        *([("GET POST PUT PATCH DELETE", "/v1/{rest:path}", shadow.pass_on)] if shadow else own),
    ):
        app.add_api_route(path, routes.guarded(path, handler), methods=methods.split())

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        hint = "The base URL ends in /v1, except for Anthropic's clients."
        return Refusal(
            error.status_code, f"{error.detail}: {request.method} {request.url.path}. {hint}"
        ).response(request)

    return app


class _Routes:
    def __init__(self, runtime: Runtime, key: str, journal: Journal | None) -> None:
        self._runtime, self._settings, self._key, self._journal = runtime, runtime.config.serve, key, journal
        self._models = [
            AGENT,
            *(role for role in runtime.loop.strategy.roles if role not in runtime.config.roles),
        ]
        self._started, self._running = int(time.time()), 0
        self._registry = prometheus.CollectorRegistry()
        shared: dict[str, Any] = {"namespace": "misstep", "registry": self._registry}
        self._requests = prometheus.Counter("requests", "Requests answered", ["route", "status"], **shared)
        self._seconds = prometheus.Histogram("request_seconds", "Time to answer", ["route"], **shared)
        self._tokens = prometheus.Counter("tokens", "Tokens of chat requests", ["kind"], **shared)
        self._episodes = prometheus.Counter("episodes", "Conversations by how they ended", ["stop"], **shared)
        for name, about, read in (
            ("running", "Chat requests under way", lambda: self._running),
            ("passes", "The model's passes so far", lambda: getattr(runtime.batcher, "passes", 0)),
            ("rows", "Replies advanced by those passes", lambda: getattr(runtime.batcher, "rows", 0)),
        ):
            prometheus.Gauge(name, about, **shared).set_function(read)

    def guarded(self, route: str, handler: Handler) -> Handler:
        async def guard(request: Request) -> Response:
            start = time.perf_counter()
            try:
                if route != "/health":
                    self._admit(request)
                response = await handler(request)
            except ClientDisconnect:
                response = Response(status_code=GONE)
            except Exception as error:
                response = _refusal(error).response(request)
            self._requests.labels(route, response.status_code).inc()
            self._seconds.labels(route).observe(time.perf_counter() - start)
            return response

        return guard

    async def health(self, request: Request) -> Response:
        return as_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        about = {"object": "model", "created": self._started, "owned_by": "misstep"}
        if name := request.path_params.get("name"):
            return as_response({"id": self._model(name)} | about)
        return as_response({"object": "list", "data": [{"id": name} | about for name in self._models]})

    async def chat(self, request: Request) -> Response:
        api = APIS[request.scope["route"].path](await read_body(request, self._settings.max_body_bytes))
        self._model(api.asked.model)
        if self._running >= self._settings.max_queue:
            raise Refusal(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        work = asyncio.create_task(
            answer(self._runtime, api.asked, pieces.put_nowait if api.asked.streams else None)
        )
        gone = asyncio.create_task(_disconnect(request))

        def ended(_: object) -> None:
            self._running -= 1
            gone.cancel()
            pieces.put_nowait(None)
            if not work.cancelled() and not work.exception():
                self._count(work.result())

        self._running += 1
        work.add_done_callback(ended)
        gone.add_done_callback(lambda _: work.cancel())
        # Until there are words to send, a failure can still have its own status.
        if (first := await pieces.get()) is None:
            if work.cancelled():
                raise ClientDisconnect
            reply = work.result()
            if not api.asked.streams:
                return as_response(api.whole(reply))
        return StreamingResponse(_events(api, first, pieces, work), media_type="text/event-stream")

    def _count(self, reply: Reply) -> None:
        for kind, count in zip(("prompt", "completion"), reply.tokens, strict=True):
            self._tokens.labels(kind).inc(count)
        if stop := reply.about.get("stop"):
            self._episodes.labels(stop).inc()

    async def submit(self, request: Request) -> Response:
        journal, asked = self._jobs(), await self._body(request, Submission)
        if asked.webhook:
            check_allowed(asked.webhook, self._settings)
        if journal.open_count() >= self._settings.max_jobs:
            raise Refusal(429, "Too many jobs are open. Try again shortly.", "rate_limit_exceeded")
        return as_response(journal.view(journal.submit(asked)), 202)

    async def poll(self, request: Request) -> Response:
        return as_response(self._jobs().view(self._job(request)))

    async def cancel(self, request: Request) -> Response:
        self._jobs().cancel(job := self._job(request))
        return as_response(self._jobs().view(job))

    async def answer(self, request: Request) -> Response:
        if not self._jobs().answer(job := self._job(request), await self._body(request, Answer)):
            raise Refusal(409, "This job is not waiting for an answer.")
        return as_response(self._jobs().view(job))

    def _admit(self, request: Request) -> None:
        if self._key:
            given = request.headers.get("authorization", "").partition(" ")[2] or request.headers.get(
                "x-api-key", ""
            )
            if not hmac.compare_digest(given.encode(), self._key.encode()):
                raise Refusal(
                    401, "Give the server's API key as a bearer token or `x-api-key`.", "invalid_api_key"
                )
        elif "origin" in request.headers or not is_loopback(request.url.hostname or ""):
            # Otherwise any web page could drive it through a browser on this machine.
            raise Refusal(
                403, "Set `serve.api_key_env` to serve browsers, or a host name other than localhost."
            )

    def _model(self, name: str) -> str:
        if name not in self._models:
            message = f"There is no model `{shorten(name, 80)}`. Choose from {', '.join(self._models)}."
            raise Refusal(404, message, "model_not_found", "model")
        return name

    def _jobs(self) -> Journal:
        if not self._journal:
            raise Refusal(404, "Jobs run on the server's own tools. Start it with --env.")
        return self._journal

    def _job(self, request: Request) -> str:
        if not self._jobs().has(job := request.path_params["id"]):
            raise Refusal(404, "There is no job with this id.")
        return job

    async def _body(self, request: Request, form: type[Body]) -> Body:
        return validated(form, await read_body(request, self._settings.max_body_bytes))


async def _events(
    api: Api, piece: str | None, pieces: asyncio.Queue[str | None], work: asyncio.Task[Reply]
) -> AsyncIterator[str]:
    yield _encoded(api.begin())
    while piece is not None:
        yield _encoded(api.words(piece))
        piece = await pieces.get()
    if not work.cancelled():
        error = work.exception()
        yield _encoded([api.failure(_refusal(error))] if error else api.end(work.result()))


def _encoded(events: Iterable[dict[str, Any] | str]) -> str:
    lines = []
    for event in events:
        lines += [f"event: {event['type']}"] if isinstance(event, dict) and "type" in event else []
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n")
    return "\n".join([*lines, ""])


def _refusal(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UserError | Unavailable):
        return Refusal(400 if isinstance(error, UserError) else 503, str(error))
    log.error("A request failed.", exc_info=error)
    return Refusal(500, "The server failed. Its log says why.")


async def _disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
