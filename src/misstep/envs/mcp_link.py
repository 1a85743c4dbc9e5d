"""A connection to an MCP server, for blocking code on any thread. It is made again when it breaks."""

import atexit
import os
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from misstep.config.api_keys import api_key
from misstep.config.schema import Mcp
from misstep.core import limits
from misstep.core.errors import UserError, describe
from misstep.core.values import one_line
from misstep.data.literals import decoded
from misstep.envs.schema import inlined, schema_fields
from misstep.types.tools import Tool

START_SECONDS = 60.0
RETRY_SECONDS = 0.5
NOT_MADE = (401, 402, 403, 407, 429, 503)
HTTP_ERROR = -31000
"""This code is misstep's own, outside the range that JSON-RPC reserves."""
WRAPPED = "result"
"""The SDK's servers put a structured result that is not an object in this field."""


class ToolFailed(Exception):
    """The server answered, with an error for the agent to read."""


class TurnedAway(ConnectionRefusedError):
    """An HTTP status said that the call was not made, through no fault of its own."""


class Link:
    def __init__(self, settings: Mcp, timeout: float) -> None:
        self.settings, self.timeout = settings, timeout
        self._whole, self._connection = ExitStack(), ExitStack()
        self._portal = self._whole.enter_context(start_blocking_portal())
        self._stderr = self._whole.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self._client: Client | None = None
        self._lock = threading.RLock()
        self._wrapped: set[str] = set()
        self._gave_up = False
        atexit.register(self.close)
        try:
            self._connect()
            self.tools = self._list_tools()
        except (ConnectionError, TimeoutError, ToolFailed) as error:
            key = "mcp.url" if settings.url else "mcp.command"
            raise UserError(f"The MCP server does not answer ({describe(error)}). Check `{key}`.") from None

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Call a tool.

        Raise ToolFailed, TimeoutError, or ConnectionError if the server went away meanwhile.
        """
        result = self._ask(lambda client: client.call_tool(name, arguments))
        text = "\n".join(getattr(part, "text", None) or _stand_in(part) for part in result.content)
        if result.is_error:
            raise ToolFailed(text.removeprefix(f"Error executing tool {name}: ") or "the tool failed")
        if (structured := result.structured_content) is not None:
            is_wrapped = name in self._wrapped and isinstance(structured, dict)
            return structured.get(WRAPPED) if is_wrapped else structured
        return decoded(text) if text else None

    def reach(self) -> Client:
        """Return a connected client. Wait for a server that has gone, but after one vain wait only try it."""
        with self._lock:
            deadline = time.monotonic() + (0 if self._gave_up else self.settings.restart_seconds)
            while self._client is None:
                try:
                    self._connect()
                except ConnectionError:
                    if time.monotonic() >= deadline:
                        self._gave_up = True
                        raise
                    time.sleep(RETRY_SECONDS)
            self._gave_up = False
            return self._client

    def drop(self) -> None:
        """Close the connection, which ends a server that misstep started."""
        with self._lock, suppress(Exception):
            self._client = None
            self._connection.close()

    def close(self) -> None:
        self.drop()
        self._whole.close()

    def _ask(self, request: Callable[[Client], Awaitable[Any]]) -> Any:
        client = self.reach()

        async def in_time() -> Any:
            with anyio.fail_after(self.timeout):
                return await request(client)

        try:
            return self._portal.call(in_time)
        except TimeoutError:
            raise
        except Exception as error:
            if isinstance(error, MCPError) and error.code == HTTP_ERROR:
                kind = TurnedAway if error.data in NOT_MADE else ConnectionError
                raise kind(error.message) from None
            if isinstance(error, MCPError) and not _is_lost(error):
                raise ToolFailed(error.message) from None
            with self._lock:
                if self._client is client:
                    self.drop()
            raise ConnectionError(f"the MCP server went away ({_cause(error)})") from None

    def _connect(self) -> None:
        self._stderr.seek(0)
        self._stderr.truncate()
        try:
            opened = self._portal.wrap_async_context_manager(self._opened())
            self._client = self._connection.enter_context(opened)
        except UserError:
            raise
        except Exception as error:
            self._stderr.seek(0)
            last = one_line(self._stderr.read().strip().rpartition("\n")[2])[:300]
            raise ConnectionError(_cause(error) + (f"; it said: {last}" if last else "")) from None

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[Client]:
        settings = self.settings
        async with AsyncExitStack() as held:
            if settings.url:
                key = api_key(settings.api_key_env, "mcp")
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                timeout, hooks = httpx2.Timeout(START_SECONDS, read=None), {"response": [_mark_status]}
                http = httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks=hooks)
                transport = streamable_http_client(
                    settings.url, http_client=await held.enter_async_context(http)
                )
            else:
                transport = stdio_client(_process(settings), errlog=self._stderr)
            patience = max(START_SECONDS, self.timeout + 1)
            client = Client(transport, read_timeout_seconds=patience, validate_tool_results=False)
            yield await held.enter_async_context(client)

    def _list_tools(self) -> dict[str, Tool]:
        tools: dict[str, Tool] = {}
        cursors: list[str | None] = [None]
        while len(tools) <= limits.TOOLS >= len(cursors):
            page = self._ask(lambda client: client.list_tools(cursor=cursors[-1]))
            tools |= {listed.name: self._tool(listed) for listed in page.tools}
            if not page.next_cursor or page.next_cursor in cursors:
                return tools
            cursors.append(page.next_cursor)
        raise UserError(f"The MCP server lists more than {limits.TOOLS:,} tools or pages. Serve fewer.")

    def _tool(self, listed: types.Tool) -> Tool:
        hints, output = listed.annotations or types.ToolAnnotations(), inlined(listed.output_schema or {})
        if list(output.get("properties", ())) == [WRAPPED]:
            self._wrapped.add(listed.name)
            output = output["properties"][WRAPPED]
        return Tool(
            name=listed.name,
            description=listed.description or "",
            parameters=inlined(listed.input_schema),
            result_fields=schema_fields(output),
            read_only=bool(hints.read_only_hint),
            idempotent=bool(hints.idempotent_hint),
        )


async def _mark_status(response: httpx2.Response) -> None:
    """Put an HTTP failure into the reply's body, since the SDK would report it as the call's own error."""
    status = response.status_code
    if response.request.method != "POST" or not (status in NOT_MADE or status == 408 or status >= 500):
        return
    hint = "; check `mcp.api_key_env`" if status in (401, 403) else ""
    error = {"code": HTTP_ERROR, "message": f"the MCP server answered HTTP {status}{hint}", "data": status}
    await response.aclose()
    reply = httpx2.Response(status, json={"jsonrpc": "2.0", "id": None, "error": error})
    vars(response).update(vars(reply), _request=response.request)


def _process(settings: Mcp) -> StdioServerParameters:
    command = settings.command or []
    try:
        program, *words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise UserError(f"`mcp.command` cannot be read ({error}). Write it as a list of words.") from None
    return StdioServerParameters(
        command=sys.executable if program == "python" else program,
        args=words,
        cwd=settings.cwd,
        env={name: _variable(name) for name in settings.env},
    )


def _variable(name: str) -> str:
    if name not in os.environ:
        raise UserError(f"`mcp.env` names {name}, which is not set. Export it.")
    return os.environ[name]


def _is_lost(error: MCPError) -> bool:
    """Return whether the connection is lost. A server that has restarted no longer knows the session."""
    gone = error.code in (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT)
    return gone or (error.code == types.INVALID_REQUEST and "session" in error.message.lower())


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return describe(error)


def _stand_in(part: Any) -> str:
    if part.type == "text":
        return ""
    return getattr(getattr(part, "resource", None), "text", None) or f"[{part.type}]"
