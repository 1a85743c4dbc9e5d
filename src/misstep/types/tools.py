"""Tools as data: their schemas, their signatures in a prompt, and checking a call against them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, overload

from pydantic import BaseModel

from misstep.core.errors import suggest
from misstep.core.values import as_json, one_line

Detail = Literal["compact", "signatures", "summaries", "full"]
Function = TypeVar("Function")
MARKS = "__misstep_tool__"
TYPES: dict[str, type] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list,
    "object": dict,
}


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(
    *,
    read_only: bool = False,
    idempotent: bool = False,
    timeout: float | None = None,
    runs_code: bool = False,
) -> Callable[[Function], Function]: ...
def tool(
    function: Any = None,
    /,
    *,
    read_only: bool = False,
    idempotent: bool = False,
    timeout: float | None = None,
    runs_code: bool = False,
) -> Any:
    """Say what is safe to do with a tool. An unmarked tool is assumed to have side effects.

    Args:
        read_only: It changes nothing, so it may run in parallel and after another step has failed.
        idempotent: Calling it twice is the same as calling it once, so it may be run again.
        timeout: Seconds to wait for it, in place of `agent.tool_timeout`.
        runs_code: It runs what the model wrote, so it is refused unless the config has `allow_code: true`.
    """
    marks = {"read_only": read_only, "idempotent": idempotent, "timeout": timeout, "runs_code": runs_code}

    def mark(target: Function) -> Function:
        setattr(target, MARKS, marks)
        return target

    return mark(function) if function else mark


class Tool(BaseModel):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    """The parameters are a JSON schema of type object."""
    result_fields: list[str] = []
    routine: bool = False
    """Solutions call a routine tool on the way, and no milestone asks for it."""
    read_only: bool = False
    idempotent: bool = False
    timeout: float | None = None
    runs_code: bool = False

    @property
    def properties(self) -> dict[str, dict[str, Any]]:
        return self.parameters.get("properties", {})

    @property
    def required(self) -> list[str]:
        return self.parameters.get("required", [])

    @property
    def summary(self) -> str:
        """Return the first sentence of the description."""
        return re.split(r"(?<=[.!?]) ", one_line(self.description))[0]

    @property
    def repeatable(self) -> bool:
        return self.read_only or self.idempotent

    def signature(self, detail: Detail) -> str:
        parameters = ", ".join(self._parameter(name) for name in self.properties)
        text = f"{self.name}({parameters})"
        if self.result_fields:
            text += f" -> {', '.join(self.result_fields)}"
        if detail in ("summaries", "full") and self.description:
            text += f"  # {one_line(self.description) if detail == 'full' else self.summary}"
        if detail == "full":
            for name, schema in self.properties.items():
                if schema.get("description"):
                    text += f"\n  {name}: {one_line(schema['description'])}"
        return text

    def _parameter(self, name: str) -> str:
        kind = _type_name(self.properties[name])
        optional = "" if name in self.required else "?"
        return f"{name}{optional}" + ("" if kind in ("", "str") else f": {kind}")

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments by name. Raises ValueError with a message that the agent can act on."""
        if len(args) > len(self.properties):
            raise ValueError(f"too many arguments for {self.signature('signatures')}")
        bound = dict(zip(self.properties, args, strict=False))
        for name, value in kwargs.items():
            if name in bound:
                raise ValueError(f"`{name}` is given twice")
            if name not in self.properties and not self.parameters.get("additionalProperties"):
                raise ValueError(f"{self.name} has no argument `{name}`.{suggest(name, self.properties)}")
            bound[name] = value
        for name in self.required:
            if name not in bound:
                raise ValueError(f"{self.name} needs `{name}`")
        return bound


ANSWER, CANNOT = "answer", "cannot"
ENDINGS = {
    ANSWER: Tool(name=ANSWER, parameters={"properties": {"value": {}}, "required": ["value"]}),
    CANNOT: Tool(name=CANNOT, parameters={"properties": {"reason": {}}}),
}
"""These calls end a plan. The executor answers them itself."""


def _type_name(schema: Any) -> str:
    if not isinstance(schema, dict):
        return ""
    if "enum" in schema:
        return "|".join(as_json(option) for option in schema["enum"])
    if "anyOf" in schema:
        return "|".join(filter(None, map(_type_name, schema["anyOf"])))
    kind = schema.get("type")
    if kind == "array" and (item := _type_name(schema.get("items"))):
        return f"list[{item}]"
    if kind == "object" and schema.get("properties"):
        return "{" + ", ".join(schema["properties"]) + "}"
    return TYPES[kind].__name__ if isinstance(kind, str) and kind in TYPES else ""
