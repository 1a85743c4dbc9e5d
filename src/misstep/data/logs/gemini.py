"""Gemini's `generateContent`, in the names of its REST API or of its Python SDK."""

from typing import Any

from misstep.data.logs.format import (
    LEFT_OUT,
    Entry,
    Fields,
    LogFormat,
    Part,
    Result,
    call_of,
    fields_of,
    listed,
    role_of,
    system_entry,
)
from misstep.types.messages import USER


class Gemini(LogFormat):
    name = "Gemini"

    def request(self, record: Fields) -> list[Any] | None:
        if "contents" not in record:
            return None
        system = (fields_of(record.get("config")) | record).get("system_instruction")
        contents = (
            Entry(USER, [item]) if isinstance(item, str) else item for item in listed(record["contents"])
        )
        return [*system_entry(fields_of(system).get("parts", system)), *contents]

    def reply(self, response: Fields) -> list[Any] | None:
        candidates = listed(response.get("candidates"))
        return listed(fields_of(candidates[0]).get("content")) if candidates else None

    def tools(self, request: Fields) -> list[Any] | None:
        groups = map(fields_of, listed((fields_of(request.get("config")) | request).get("tools")))
        declared = [
            fields_of(tool) for group in groups for tool in listed(group.get("function_declarations"))
        ]
        return [
            tool | {"parameters": tool.get("parameters_json_schema") or _json_schema(tool.get("parameters"))}
            for tool in declared
        ] or None

    def entry(self, fields: Fields) -> Entry | None:
        return (
            Entry(role_of(fields.get("role", USER)), listed(fields["parts"])) if "parts" in fields else None
        )

    def part(self, fields: Fields) -> Part | None:
        if call := fields.get("function_call"):
            return call_of(call)
        if result := fields_of(fields.get("function_response")):
            value = result.get("response")
            if isinstance(value, dict) and list(value) in (["output"], ["result"]):  # It has to be an object.
                [value] = value.values()
            return Result(result.get("id"), value, result.get("name"))
        return LEFT_OUT if fields.get("thought") or list(fields) == ["thought_signature"] else None


def _json_schema(schema: Any) -> Any:
    """Gemini writes a type in capitals, and its SDK writes every keyword, set or not."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: item.lower() if key == "type" and isinstance(item, str) else _json_schema(item)
        for key, item in schema.items()
        if item is not None
    }
