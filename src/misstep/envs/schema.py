"""Describing a Python method as a tool, from its hints and docstring."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, get_args, get_origin, get_type_hints, is_typeddict

import docstring_parser
from pydantic import BaseModel, Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from misstep.core.values import as_result
from misstep.types.tools import MARKS, TYPES, Tool

MOST_REFERENCES = 10_000
"""No more of one schema's references are followed. A few that nest can stand for billions."""
DOCSTRING_TYPES = {kind.__name__: name for name, kind in TYPES.items()}


class Method:
    """This holds a tool's schema, and converts JSON arguments to the types that its hints ask for."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        hints: dict[str, Any] = {}
        with suppress(NameError, TypeError):  # Hints that only a type checker can resolve say nothing here.
            hints = get_type_hints(function, include_extras=True)
        doc = docstring_parser.parse(inspect.getdoc(function) or "")
        notes = {parameter.arg_name: parameter.description for parameter in doc.params}
        schema: dict[str, Any] = {"type": "object", "properties": {}, "required": []}
        self._adapters: dict[str, TypeAdapter[Any]] = {}
        self._fields: dict[str, FieldInfo] = {}
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                schema["additionalProperties"] = True
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            hint, default = hints.get(parameter.name, Any), parameter.default
            if isinstance(default, FieldInfo):  # Only a framework would put its value in its place.
                hint = Annotated[hint, Field(description=default.description), *default.metadata]
                self._fields[parameter.name] = default
                default = parameter.empty if default.is_required() else default.default
            self._adapters[parameter.name], described = _describe(
                hint if default is not None else hint | None
            )
            if note := notes.get(parameter.name):
                described["description"] = note
            schema["properties"][parameter.name] = described
            if default is parameter.empty:
                schema["required"].append(parameter.name)
        self.tool = Tool(
            name=name,
            description=(doc.description or "").strip(),
            parameters=schema,
            result_fields=_fields(hints.get("return")),
            **getattr(function, MARKS, {}),
        )

    def bind(self, instance: Any, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Return the call, ready to run. Raises ValueError for arguments that do not fit."""
        converted = self.convert(arguments)
        return lambda: finished(getattr(instance, self.tool.name)(**converted))

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert arguments to their hinted types, or raise a ValueError that the agent can act on."""
        omitted = {name: field for name, field in self._fields.items() if name not in arguments}
        converted = arguments | {
            n: field.get_default(call_default_factory=True) for n, field in omitted.items()
        }
        for name, adapter in self._adapters.items():
            if name in arguments:
                try:
                    converted[name] = adapter.validate_python(arguments[name])
                except ValidationError as error:
                    first = error.errors()[0]
                    inner = [part for part in first["loc"] if str(part).replace("-", "_").isidentifier()]
                    raise ValueError(f"`{'.'.join(map(str, [name, *inner]))}`: {first['msg']}") from None
        return converted


def finished(result: Any) -> Any:
    """Read a lazy result as part of its call, so that it has the tool's thread, timeout and errors."""

    async def awaited() -> Any:
        value = await result if inspect.isawaitable(result) else result
        return as_result([item async for item in value] if inspect.isasyncgen(value) else value)

    return awaited() if inspect.isawaitable(result) or inspect.isasyncgen(result) else as_result(result)


def documented(docstring: str, schema: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Split a whole docstring into its summary, and a schema that has its notes on the arguments.

    Both come back as they are if the schema describes its arguments already, or the text describes none.
    """
    properties = {name: dict(item) for name, item in schema["properties"].items() if isinstance(item, dict)}
    doc = docstring_parser.parse(docstring)
    notes = [note for note in doc.params if note.arg_name in properties]
    if not notes or any(item.get("description") for item in properties.values()):
        return docstring.strip(), schema
    for note in notes:
        described = properties[note.arg_name]
        kind = DOCSTRING_TYPES.get((note.type_name or "").replace(", optional", "").strip())
        if kind and not described.keys() & {"type", "anyOf", "oneOf", "allOf", "enum", "const"}:
            described["type"] = kind
        if note.description:
            described["description"] = note.description
    return (doc.description or "").strip(), schema | {"properties": schema["properties"] | properties}


def _describe(hint: Any) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(hint)
        schema = adapter.json_schema()
    except PydanticUserError:
        return TypeAdapter(Any), {}
    return adapter, inlined(schema)


def inlined(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema with its definitions inlined, so that a signature can show them."""
    return _inline(schema, schema, (), count())


def schema_fields(schema: Any) -> list[str]:
    """Return the fields of a result that has this schema."""
    if not isinstance(schema, dict):
        return []
    if schema.get("type") == "array":
        return [f"[0].{name}" for name in schema_fields(schema.get("items"))]
    return list(schema.get("properties", ()))


def _inline(schema: Any, root: dict[str, Any], within: tuple[str, ...], followed: Iterator[int]) -> Any:
    if isinstance(schema, list):
        return [_inline(item, root, within, followed) for item in schema]
    if not isinstance(schema, dict):
        return schema
    target: Any = {}
    # A recursive type ends where it would repeat. Nothing that is not local is fetched.
    if isinstance(ref := schema.get("$ref"), str) and ref not in within and next(followed) < MOST_REFERENCES:
        with suppress(Unresolvable):
            resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
            target = _inline(resolver.lookup(ref).contents, root, (*within, ref), followed)
    rest = {
        key: _inline(value, root, within, followed)
        for key, value in schema.items()
        if key != "$defs" and not (key == "$ref" and isinstance(ref, str))
    }
    return target | rest if isinstance(target, dict) else rest


def _fields(hint: Any) -> list[str]:
    if get_origin(hint) is list and get_args(hint):
        return [f"[0].{name}" for name in _fields(get_args(hint)[0])]
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        return list(hint.model_fields)
    if dataclasses.is_dataclass(hint):
        return [field.name for field in dataclasses.fields(hint)]
    return list(hint.__annotations__) if is_typeddict(hint) else list(getattr(hint, "_fields", ()))
