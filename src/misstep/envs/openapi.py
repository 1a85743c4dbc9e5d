"""The operations of an OpenAPI document as tools. FastMCP makes their schemas and their requests.

Nothing can reset a real API, so it is treated as an MCP server with no reset is.
"""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
import yaml
from fastmcp.server.providers.openapi import OpenAPIProvider
from fastmcp.utilities.openapi.director import RequestDirector
from jsonschema_path import SchemaPath

from misstep.config.api_keys import api_key
from misstep.config.schema import OpenApi
from misstep.core import limits
from misstep.core.errors import UserError, suggest
from misstep.core.files import read_text
from misstep.core.values import as_data, one_line, shorten
from misstep.core.yaml import explained
from misstep.data.literals import decoded
from misstep.envs.mcp_link import NOT_MADE, ToolFailed, TurnedAway
from misstep.envs.schema import inlined, schema_fields
from misstep.types.tools import Tool

READS, IDEMPOTENT = ("GET", "HEAD"), ("PUT",)


class Service:
    def __init__(self, settings: OpenApi, timeout: float) -> None:
        self._url, key = settings.url, api_key(settings.api_key_env, "openapi")
        headers = (
            {settings.api_key_header: key} if settings.api_key_header else {"Authorization": f"Bearer {key}"}
        )
        self._client = httpx2.Client(headers=headers if key else {}, timeout=timeout)
        self._routes: dict[str, Any] = {}
        self.tools: dict[str, Tool] = {}
        document = _document(path := Path(settings.document))
        logging.getLogger("fastmcp").setLevel(logging.CRITICAL)
        try:
            OpenAPIProvider(document, httpx2.AsyncClient(), mcp_component_fn=self._add)
            self._director = RequestDirector(SchemaPath.from_dict(document))
        except Exception as error:  # The library raises several kinds.
            why = shorten(one_line(str(error)), 300)
            raise UserError(
                f"{path}: not an OpenAPI 3 document that can be read ({why}). Check `openapi.document`."
            ) from None
        for name in settings.operations or ():
            if name not in self.tools:
                raise UserError(
                    f"`openapi.operations` has `{name}`, which {path} does not.{suggest(name, self.tools)}"
                )
        self.tools = {name: self.tools[name] for name in settings.operations or self.tools}
        if not 0 < len(self.tools) <= limits.TOOLS:
            raise UserError(
                f"{path} has {len(self.tools):,} operations. Give one with 1 to {limits.TOOLS:,}."
            )

    def check_repeatable(self) -> None:
        if changing := [name for name, tool in self.tools.items() if not tool.read_only]:
            raise UserError(
                f"Training calls tools thousands of times, and {len(changing)} of the API's, such as "
                f"`{changing[0]}`, are not GET or HEAD. List only those in `openapi.operations`, or set "
                "`allow_side_effects: true` if the calls can do no harm."
            )

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        request = self._director.build(self._routes[name], arguments, self._url)
        request.headers.update({key: value for key, value in self._client.headers.items() if key != "accept"})
        request.extensions["timeout"] = self._client.timeout.as_dict()
        try:
            response = self._client.send(request)
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            raise TurnedAway("the API cannot be reached; check `openapi.url`") from None
        except httpx2.HTTPError:
            raise TimeoutError from None  # Which tells the agent that it may have taken effect.
        if (status := response.status_code) in NOT_MADE:
            raise TurnedAway(
                f"the API answered HTTP {status}" + "; check `openapi.api_key_env`" * (status in (401, 403))
            )
        if status >= 500 or status == 408:
            raise ConnectionResetError(f"the API answered HTTP {status}")
        if not response.is_success:
            raise ToolFailed(f"HTTP {status}: {one_line(response.text)}")
        with suppress(ValueError, RecursionError):
            if "json" in response.headers.get("content-type", ""):
                return json.loads(response.text)
        return response.text or None

    def _add(self, route: Any, made: Any) -> None:
        output = inlined(made.output_schema or {})
        self._routes[made.name] = route
        self.tools[made.name] = Tool(
            name=made.name,
            description=made.description or "",
            parameters=inlined(made.parameters),
            result_fields=schema_fields(
                output["properties"]["result"] if output.get("x-fastmcp-wrap-result") else output
            ),
            read_only=route.method in READS,
            idempotent=route.method in IDEMPOTENT,
        )


class Session:
    """One episode's view of the API. Its state is the changes that it has asked for and got."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.state: dict[str, list[dict[str, Any]]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        raise TypeError("a real API has no copies")

    def reset(self) -> None:
        pass

    def snapshot(self) -> Any:
        return {"state": self.state}

    def list_tools(self) -> list[Tool]:
        return list(self._service.tools.values())

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        result = self._service.call(name, arguments)
        if not self._service.tools[name].read_only:
            self.state.setdefault(name, []).append(arguments)
        return result


def _document(path: Path) -> Any:
    if isinstance(document := decoded(read_text(path)), str):
        with explained(path):
            document = yaml.safe_load(document)
    try:
        limits.check_size(document)
    except ValueError as error:
        raise UserError(f"{path}: it is {error}. Keep only the operations that the agent needs.") from None
    return as_data(document)  # YAML reads a status as a number.
