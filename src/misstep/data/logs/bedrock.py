"""Amazon Bedrock's Converse API, in which a part's only key says what it is."""

from typing import Any

from misstep.core.values import as_json
from misstep.data.logs.format import (
    LEFT_OUT,
    Fields,
    LogFormat,
    Part,
    Result,
    call_of,
    fields_of,
    listed,
)


class Bedrock(LogFormat):
    name = "Bedrock Converse"

    def requests(self, record: Fields) -> list[Fields] | None:
        if not (
            request := fields_of(record.get("input")).get("input_body_json")
        ):  # An invocation log has one.
            return None
        return [{"request": request, "response": fields_of(record.get("output")).get("output_body_json")}]

    def reply(self, response: Fields) -> list[Any] | None:
        return listed(fields_of(response.get("output")).get("message")) or None

    def tools(self, request: Fields) -> list[Any] | None:
        tools = listed(fields_of(request.get("tool_config")).get("tools"))
        specs = (fields_of(fields_of(tool).get("tool_spec")) for tool in tools)
        return [
            spec | {"parameters": fields_of(spec.get("input_schema")).get("json")} for spec in specs
        ] or None

    def part(self, fields: Fields) -> Part | None:
        if use := fields_of(fields.get("tool_use")):
            return call_of(use, use.get("tool_use_id"))
        if result := fields_of(fields.get("tool_result")):
            content = [_typed(fields_of(block)) for block in listed(result.get("content"))]
            return Result(
                result.get("tool_use_id"), content or None, is_error=result.get("status") == "error" or None
            )
        if guarded := fields_of(fields_of(fields.get("guard_content")).get("text")):
            return str(guarded.get("text", ""))
        return (
            LEFT_OUT
            if fields.keys() & {"reasoning_content", "cache_point"} and "type" not in fields
            else None
        )


def _typed(block: Fields) -> Fields:
    if "json" in block or "text" in block:
        return {"type": "text", "text": as_json(block["json"]) if "json" in block else block["text"]}
    return {"type": "image" if "image" in block else "document"}
