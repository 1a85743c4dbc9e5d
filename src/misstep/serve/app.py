"""The HTTP routes, and the limits in front of them."""

import asyncio
import hmac
import ipaddress
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from misstep.core import limits
from misstep.core.errors import UserError
from misstep.core.values import as_data, shorten
from misstep.serve import chat
from misstep.serve.journal import Answer, Journal, Submission
from misstep.serve.pair import Runtime
from misstep.serve.webhooks import check_allowed
from misstep.serve.wire import Refusal, as_response, completion
from misstep.serve.worker import Worker
from misstep.types.protocols import Unavailable

AGENT = "misstep"
GONE = 499
Body = TypeVar("Body", bound=BaseModel)
Handler = Callable[[Request], Awaitable[Response]]
log = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def create_app(runtime: Runtime, key: str = "", worker: Worker | None = None) -> FastAPI:
    @asynccontextmanager
    async def working(app: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(worker.run()) if worker and runtime.config.serve.workers else None
        yield
        if worker and task:
            worker.stop()
            await task

    app, routes = (
        FastAPI(lifespan=working, openapi_url=None),
        _Routes(runtime, key, worker.journal if worker else None),
    )
    for method, path, handler in (
        ("GET", "/health", routes.health),
        ("GET", "/metrics", routes.metrics),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name}", routes.models),
        ("POST", "/v1/chat/completions", routes.chat),
        ("POST", "/v1/jobs", routes.submit),
        ("GET", "/v1/jobs/{id}", routes.poll),
        ("POST", "/v1/jobs/{id}/cancel", routes.cancel),
        ("POST", "/v1/jobs/{id}/answer", routes.answer),
    ):
        app.add_api_route(path, routes.guarded(path, handler), methods=[method])

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}. The base URL ends in /v1."
        return Refusal(error.status_code, message).response()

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
            except Refusal as refusal:
                response = refusal.response()
            except ClientDisconnect:
                response = Response(status_code=GONE)
            except (UserError, Unavailable) as error:
                response = Refusal(400 if isinstance(error, UserError) else 503, str(error)).response()
            except Exception:
                log.exception("%s failed", route)
                response = Refusal(500, "The server failed. Its log says why.").response()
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
        asked = await self._body(request, chat.ChatRequest)
        answer = chat.as_agent if self._model(asked.model) == AGENT else chat.as_role
        if self._running >= self._settings.max_queue:
            raise Refusal(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")
        self._running += 1
        work, gone = (
            asyncio.create_task(answer(self._runtime, asked)),
            asyncio.create_task(_disconnect(request)),
        )
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
        finally:
            self._running -= 1
            work.cancel()
            gone.cancel()
        reply = work.result()
        for kind, count in zip(("prompt", "completion"), reply.tokens, strict=True):
            self._tokens.labels(kind).inc(max(0, count))
        if stop := reply.about.get("stop"):
            self._episodes.labels(stop).inc()
        return completion(asked, reply)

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
            given = request.headers.get("authorization", "").partition(" ")[2]
            if not hmac.compare_digest(given.encode(), self._key.encode()):
                raise Refusal(401, "Give the server's API key as a bearer token.", "invalid_api_key")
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
        data, most = bytearray(), self._settings.max_body_bytes
        async for chunk in request.stream():
            data += chunk
            if len(data) > most:
                raise Refusal(
                    413, f"The body is over {most:,} bytes. Shorten it, or raise `serve.max_body_bytes`."
                )
        try:
            limits.check_json(text := data.decode("utf-8-sig"))
            limits.check_size(value := json.loads(text))
            return form.model_validate(as_data(value))
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"])) or None
            raise Refusal(400, f"`{param or 'body'}`: {first['msg']}.", param=param) from None
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"The body cannot be read as JSON ({shorten(str(error), 100)}).") from None


async def _disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
