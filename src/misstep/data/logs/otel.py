"""OpenTelemetry's GenAI spans, as OTLP JSON or as the SDKs' exporters write them."""

from typing import Any

from misstep.data.literals import decoded, literal
from misstep.data.logs.format import (
    Fields,
    LogFormat,
    Part,
    Result,
    fields_of,
    first,
    listed,
)

INPUT, OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
OPERATION = "gen_ai.operation.name"


class OpenTelemetry(LogFormat):
    name = "OpenTelemetry GenAI spans"

    def requests(self, record: Fields) -> list[Fields] | None:
        if not (spans := [fields_of(span) for span in listed(record.get("spans"))]):
            return None
        described = [(span, _attributes(span)) for span in spans]
        runs = {
            str(attributes.get("gen_ai.tool.call.id")): _run(span, attributes)
            for span, attributes in described
            if attributes.get(OPERATION) == "execute_tool"
        }
        spoken = [attributes for _, attributes in described if INPUT in attributes]
        # An agent's own span may sum up its model's spans, without the calls.
        if not (spoken := [each for each in spoken if each.get(OPERATION) != "invoke_agent"] or spoken):
            raise ValueError(f"no span of this trace has `{INPUT}`. Turn on the capture of message content")
        return [_request(attributes, runs) for attributes in spoken]

    def part(self, fields: Fields) -> Part | None:
        if fields.get("type") != "tool_call_response":
            return None
        return Result(
            fields.get("id"), first(fields, "response", "result"), fields.get("name"), fields.get("is_error")
        )


def spans_in(record: Fields) -> list[Any] | None:
    """Return the spans of an OTLP export, or None if the record is not one."""
    if "resource_spans" not in record:
        return None
    scopes = (
        s
        for resource in listed(record["resource_spans"])
        for s in listed(fields_of(resource).get("scope_spans"))
    )
    return [span for scope in scopes for span in listed(fields_of(scope).get("spans"))]


def trace_of(record: Fields) -> str:
    """Return a span's trace, or nothing if the record is no span."""
    ids = fields_of(record.get("context")) | record
    return str(ids.get("trace_id", "")) if "span_id" in ids and "role" not in record else ""


def _request(attributes: Fields, runs: dict[str, Fields]) -> Fields:
    sent, [*written] = (listed(decoded(attributes.get(key))) for key in (INPUT, OUTPUT))
    written = written if attributes.get(OPERATION) == "invoke_agent" else written[:1]  # The rest are choices.
    for part in _parts(sent):
        if part.get("type") == "tool_call_response" and runs.get(str(part.get("id")), {}).get("is_error"):
            part["is_error"] = True
    made = (runs.get(str(part.get("id")), {}) for part in _parts(written) if part.get("type") == "tool_call")
    return {
        "messages": sent,
        "output": written,
        "later_results": [run for run in made if run.get("response") is not None],
        "system": decoded(attributes.get("gen_ai.system_instructions")),
        "tools": attributes.get("gen_ai.tool.definitions"),
        "usage": {key: attributes.get(f"gen_ai.usage.{key}") for key in ("input_tokens", "output_tokens")},
        "session_id": attributes.get("gen_ai.conversation.id"),
    }


def _parts(messages: list[Any]) -> list[Fields]:
    return [part for m in messages for part in listed(fields_of(m).get("parts")) if isinstance(part, dict)]


def _run(span: Fields, attributes: Fields) -> Fields:
    status = fields_of(span.get("status"))
    is_error = "error.type" in attributes or str(first(status, "code", "status_code")).upper().endswith(
        ("ERROR", "2")
    )
    error = first(status, "message", "description") or attributes.get("error.type") or "error"
    return {
        "type": "tool_call_response",
        "id": attributes.get("gen_ai.tool.call.id"),
        "response": attributes.get("gen_ai.tool.call.result", error if is_error else None),
        "is_error": is_error or None,
    }


def _attributes(span: Fields) -> Fields:
    attributes = span.get("attributes")
    return (
        _any_value({"kvlist_value": {"values": attributes}})
        if isinstance(attributes, list)
        else fields_of(attributes)
    )


def _any_value(value: Any) -> Any:
    """Read OTLP's `AnyValue`, in which a 64-bit integer is text."""
    kind, inner = next(iter(fields_of(value).items()), ("", None))
    items = listed(fields_of(inner).get("values")) if kind in ("array_value", "kvlist_value") else []
    if kind == "kvlist_value":
        return {str(pair.get("key")): _any_value(pair.get("value")) for pair in map(fields_of, items)}
    if kind == "array_value":
        return [*map(_any_value, items)]
    return literal(str(inner)) if kind == "int_value" and str(inner).isdecimal() else inner
