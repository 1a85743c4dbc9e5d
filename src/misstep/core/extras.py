"""The optional parts of an install, and the message for one that is missing."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

from misstep.core.errors import UserError

EXTRAS = {
    "constrained": ("Constrained decoding", ["llguidance"]),
    "endpoints": ("Calling a model at an endpoint", ["openai"]),
    "gguf": ("Exporting GGUF", ["gguf"]),
    "jobs": ("Running background jobs", ["huey"]),
    "langgraph": ("Building a LangGraph graph", ["langgraph", "langchain_core"]),
    "mcp": ("Using an MCP server", ["mcp"]),
    "openapi": ("Reading an OpenAPI document", ["fastmcp"]),
    "redis": ("Keeping jobs in Redis", ["redis"]),
    "search": ("Searching for tools", ["bm25s", "Stemmer"]),
    "serve": ("Serving", ["fastapi", "prometheus_client", "starlette", "uvicorn"]),
}
"""Each extra that the library uses has its purpose, and the modules that a plain install lacks."""


def require(extra: str) -> None:
    """Raise a UserError that names the install command, unless the extra is installed."""
    if not all(map(importlib.util.find_spec, EXTRAS[extra][1])):
        raise _missing(extra)


@contextmanager
def explaining_extras() -> Iterator[None]:
    """Turn a failed import of an extra's module into the error that `require` raises."""
    try:
        yield
    except ModuleNotFoundError as error:
        for extra, (_, modules) in EXTRAS.items():
            if error.name in modules:
                raise _missing(extra) from None
        raise


def _missing(extra: str) -> UserError:
    return UserError(
        f'{EXTRAS[extra][0]} needs the `{extra}` extra. In misstep\'s checkout, run: pip install ".[{extra}]"'
    )
