"""Gathering the messages and spans that stand on lines of their own, with each session's kept apart."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from misstep.core import limits
from misstep.data.logs.conversations import is_entry
from misstep.data.logs.format import Fields, fields_of, first
from misstep.data.logs.labels import LABELS, session_of
from misstep.data.logs.otel import spans_in, trace_of
from misstep.data.logs.records import Record, read_records


def whole_records(path: Path) -> Iterator[Record]:
    """Yield a file's records, each with a whole conversation or trace.

    Lines that name no session are one conversation, up to the next system message.
    """

    @cache
    def ends() -> dict[str, int]:
        """Read the file once more, so that a session is held no longer than it lasts."""
        return {key: number for number, (_, _, key) in enumerate(_keyed(path)) if key}

    held: dict[str, Record] = {}
    for number, (record, fields, key) in enumerate(_keyed(path)):
        name = "spans" if trace_of(fields) else "messages"
        is_loose = name == "spans" or is_entry(fields)
        begins = not key and first(fields, "role", "type") in ("system", "developer")
        if key in held and (begins or len(held[key].value.get(name, ())) == limits.MESSAGES):
            yield held.pop(key)
        if is_loose or (key in held and _is_label(fields)):
            whole = held.setdefault(key, Record(record.place, {"session_id": key})).value
            whole.setdefault(name, []).extend([record.value] * is_loose)
            # On a tool's line it is about the call.
            is_result = first(fields, "role", "type") in ("tool", "function", "function_call_output")
            whole |= {label: fields[label] for label in LABELS if label in fields and not is_result}
        else:
            if key in held and "type" in fields:  # It is refused, and may be a step of the session's.
                held[key].value.setdefault("messages", []).append({"type": fields["type"]})
            elif "" in held and not record.problem:
                yield held.pop("")
            yield record
        if key and key in held and ends()[key] == number:
            yield held.pop(key)
    yield from held.values()


def _is_label(fields: Fields) -> bool:
    return any(label in fields for label in LABELS) and not any(
        isinstance(v, list | dict) for v in fields.values()
    )


def _keyed(path: Path) -> Iterator[tuple[Record, Fields, str]]:
    for record in read_records(path):
        spans = spans_in(fields_of(record.value))
        for each in [record] if spans is None else (Record(record.place, span) for span in spans):
            fields = fields_of(each.value)
            yield each, fields, trace_of(fields) or session_of(fields, "trace_id", "user_id")
