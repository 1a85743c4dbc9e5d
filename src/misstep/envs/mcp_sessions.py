"""Many episodes on one MCP server, each with state of its own.

The server holds one episode's state at a time. When another's turn comes, the server is reset and that
episode's changes are made again. The same brings back a server that died.
"""

import copy
import os
import threading
from contextlib import suppress
from typing import Any

from misstep.config.schema import Mcp
from misstep.core.errors import UserError, suggest
from misstep.envs.mcp_link import Link, ToolFailed, TurnedAway
from misstep.types.protocols import Invocation
from misstep.types.tools import Tool

_servers: dict[tuple[str, float], "Server"] = {}


class Server:
    def __init__(self, settings: Mcp, timeout: float) -> None:
        self.settings, self.link = settings, Link(settings, timeout)
        self.lock = threading.Lock()
        self.holder: object = None
        """This is the session whose state the server has."""
        reserved = {"reset_tool": settings.reset_tool, "state_tool": settings.state_tool}
        for key, name in reserved.items():
            if name and name not in self.link.tools:
                hint = suggest(name, self.link.tools)
                raise UserError(f"`mcp.{key}` is `{name}`, which the server does not have.{hint}")
        self.tools = {name: tool for name, tool in self.link.tools.items() if name not in reserved.values()}

    def check_repeatable(self) -> None:
        settings, changing = self.settings, [name for name, tool in self.tools.items() if not tool.read_only]
        if changing and not (settings.reset_tool or settings.allow_side_effects):
            raise UserError(
                f"Training calls tools thousands of times, and {len(changing)} of the MCP server's, such as "
                f"`{changing[0]}`, are not marked read-only. Set `mcp.reset_tool` to a tool that makes fresh "
                "state, or set `mcp.allow_side_effects: true` if those calls can do no harm."
            )
        if settings.url and settings.reset_tool and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError(
                "Several processes would reset each other's state at `mcp.url`. Use `mcp.command`, which "
                "gives each a server of its own."
            )


def shared_server(settings: Mcp, timeout: float) -> Server:
    """Return one server for the whole process, since two would not know of each other's resets."""
    key = settings.model_dump_json(), timeout
    if key not in _servers:
        _servers[key] = Server(settings, timeout)
    return _servers[key]


class Session:
    """A session is one episode's view of the server."""

    def __init__(self, server: Server) -> None:
        self._server, self._settings = server, server.settings
        self._setup: dict[str, Any] = {}
        self._changes: list[Invocation] = []
        self._made: dict[str, list[dict[str, Any]]] = {}
        self.state: Any = self._made
        """This is what `mcp.state_tool` returns, or else each tool's successful calls with side effects."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        if not self._settings.reset_tool:
            raise TypeError("`mcp.reset_tool` is not set")
        twin = copy.copy(self)
        twin._changes, twin._made, twin.state = copy.deepcopy((self._changes, self._made, self.state))
        return twin

    def reset(self, **setup: Any) -> None:
        if setup and not self._settings.reset_tool:
            raise ValueError("the task has `setup`, but `mcp.reset_tool` is not set")
        self._setup = setup
        if self._settings.reset_tool or self._settings.state_tool:
            self._run(None)

    def snapshot(self) -> Any:
        return {"state": self.state}

    def list_tools(self) -> list[Tool]:
        return list(self._server.tools.values())

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        return self._run((name, arguments))

    def _run(self, call: Invocation | None) -> Any:
        server = self._server
        if not self._settings.reset_tool:
            return self._run_for_real(call)
        with server.lock:
            try:
                return self._run_in_turn(call)
            except ConnectionError:  # Whatever it did is undone by the reset.
                return self._run_in_turn(call)

    def _run_for_real(self, call: Invocation | None) -> Any:
        self._server.link.reach()
        try:
            return self._call(call)
        except TurnedAway:
            raise
        except ConnectionError:
            if call and not self._server.tools[call[0]].repeatable:
                raise TimeoutError from None  # Which tells the agent that it may have taken effect.
            return self._call(call)

    def _run_in_turn(self, call: Invocation | None) -> Any:
        server, link = self._server, self._server.link
        is_held, server.holder = server.holder is self, None
        try:
            if not is_held:
                link.call(str(self._settings.reset_tool), self._setup)
                for change in self._changes:
                    with suppress(ToolFailed):
                        link.call(*change)
            result = self._call(call)
        except TimeoutError:
            link.drop()  # A call that ended late would change another episode's state.
            raise
        server.holder = self
        return result

    def _call(self, call: Invocation | None) -> Any:
        link = self._server.link
        if call is None:
            return self._look()
        if self._server.tools[call[0]].read_only:
            return link.call(*call)
        try:
            result = link.call(*call)
        except ToolFailed:  # It may have changed something first.
            self._look()
            self._changes.append(call)
            raise
        self._look()
        self._changes.append(call)
        self._made.setdefault(call[0], []).append(call[1])
        return result

    def _look(self) -> None:
        if self._settings.state_tool:
            self.state = self._server.link.call(self._settings.state_tool, {})
