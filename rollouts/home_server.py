"""An MCP server for a smart home. With no argument it speaks over stdio, and with a port over HTTP."""

import sys
from typing import Any, Literal

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel

server = MCPServer("home", log_level="WARNING")
rooms: dict[str, dict[str, Any]] = {}
READS, SETS = ToolAnnotations(read_only_hint=True), ToolAnnotations(idempotent_hint=True)


class Room(BaseModel):
    id: str
    degrees: int


@server.tool()
def reset(names: list[str], open_windows: list[str] | None = None) -> None:
    """Start anew."""
    rooms.clear()
    for number, name in enumerate(names, 1):
        window = "open" if name in (open_windows or []) else "shut"
        rooms[f"r{number}"] = {"name": name, "light": "dim", "degrees": 18, "window": window}


@server.tool(annotations=READS)
def state() -> dict[str, Any]:
    """Every room."""
    return rooms


@server.tool("rooms.find", annotations=READS)
def find_room(name: str) -> Room:
    """Look up a room."""
    for key, room in rooms.items():
        if room["name"] == name:
            return Room(id=key, degrees=room["degrees"])
    raise ToolError(f"there is no room called {name}")


@server.tool("set-light", annotations=SETS)
def set_light(room: str, level: Literal["off", "dim", "bright"]) -> None:
    """Set a room's light."""
    _room(room)["light"] = level


@server.tool("set-heat", annotations=SETS)
def set_heat(room: str, degrees: int) -> None:
    """Heat a room whose window is shut."""
    if _room(room)["window"] == "open":
        raise ToolError("the window is open")
    _room(room)["degrees"] = degrees


@server.tool("set-window", annotations=SETS)
def set_window(room: str, position: Literal["open", "shut"]) -> None:
    """Open or shut a room's window."""
    _room(room)["window"] = position


def _room(key: str) -> dict[str, Any]:
    if key not in rooms:
        raise ToolError(f"no room has the id {key}")
    return rooms[key]


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
