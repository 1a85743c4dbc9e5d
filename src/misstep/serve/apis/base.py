"""What each API does for one request, and the parts that they share."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Protocol

from jsonschema import Draft202012Validator, SchemaError
from pydantic import Field

from misstep.core.values import shorten
from misstep.data.logs.conversations import Conversation, read_whole
from misstep.serve.asked import Asked, Reply, ToolChoice
from misstep.serve.wire import Refusal, unsupported

Json = dict[str, Any]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=64)]
CHOICES = {"auto": ToolChoice(), "none": ToolChoice(allowed=()), "required": ToolChoice(is_required=True)}


class Api(Protocol):
    """An instance serves one request. A stream is `begin`, any number of `words`, and `end` or `failure`."""

    asked: Asked

    def __init__(self, body: Any) -> None: ...

    def whole(self, reply: Reply) -> Json: ...

    def begin(self) -> Iterator[Json]: ...

    def words(self, text: str) -> Iterator[Json]: ...

    def end(self, reply: Reply) -> Iterator[Json | str]: ...

    def failure(self, refusal: Refusal) -> Json: ...

    @staticmethod
    def joined(events: list[Json]) -> Json:
        """Return the whole response that another server streamed as these events."""
        ...


def conversation(key: str, request: Json, kinds: Iterable[str | None]) -> Conversation:
    """Read the messages under `key`, and the tools, whose `type` has to be one of `kinds`."""
    for number, tool in enumerate(request["tools"] or ()):
        if tool.get("type") not in kinds:
            raise unsupported(
                f"tools[{number}]",
                f"Its type is `{shorten(str(tool.get('type')), 40)}`, so give a function instead",
            )
    try:
        return read_whole(request)
    except ValueError as error:
        raise Refusal(400, f"`{key}` cannot be read: {error}.", param=key) from None


def refuse_any(body: Json, *keys: str) -> None:
    for key in keys:
        if body.get(key):
            raise unsupported(key)


def openai_choice(choice: str | Json | None) -> ToolChoice:
    """Read `tool_choice`. Chat completions nest what Responses write flat."""
    match choice or "auto":
        case str(mode) if mode in CHOICES:
            return CHOICES[mode]
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return ToolChoice([name], True)
        case {"allowed_tools": {"mode": mode, "tools": [*tools]}} | {
            "type": "allowed_tools",
            "mode": mode,
            "tools": [*tools],
        }:
            names = [name for tool in tools for name in openai_choice(tool).allowed or ()]
            return ToolChoice(names, mode == "required")
    raise Refusal(
        400, "`tool_choice` must be auto, none, required, a function or allowed tools.", param="tool_choice"
    )


def schema_in(form: Json | None, param: str) -> Json | None:
    match form or {"type": "text"}:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"json_schema": {"schema": dict(schema)}} | {"type": "json_schema", "schema": dict(schema)}:
            try:
                Draft202012Validator.check_schema(schema)
            except SchemaError as error:
                raise Refusal(
                    400, f"`{param}` has no valid schema: {shorten(error.message, 200)}.", param=param
                ) from None
            return schema or {"type": "object"}
    raise Refusal(
        400, f"`{param}` needs the `type` text, json_object, or json_schema with a `schema`.", param=param
    )


def extras(reply: Reply) -> Json:
    return {"misstep": reply.about} if reply.about else {}
