"""ShareGPT, with the roles for calls and results that LLaMA-Factory added."""

from typing import Any

from misstep.data.literals import decoded
from misstep.data.logs.format import (
    Entry,
    Fields,
    LogFormat,
    Result,
    call_of,
    first,
    listed,
    role_of,
    system_entry,
)
from misstep.types.messages import ASSISTANT, TOOL


class ShareGpt(LogFormat):
    name = "ShareGPT"

    def request(self, record: Fields) -> list[Any] | None:
        turns = decoded(record.get("conversations"))
        return [*system_entry(record.get("system")), *turns] if isinstance(turns, list) else None

    def entry(self, fields: Fields) -> Entry | None:
        speaker, value = str(first(fields, "from", "role")).lower(), first(fields, "value", "content")
        if speaker == "function_call":
            return Entry(ASSISTANT, [*map(call_of, listed(decoded(value)))], joins=True)
        if speaker in ("observation", "function_response") or ("from" in fields and role_of(speaker) == TOOL):
            return Entry(TOOL, [Result("", value)])
        return Entry(role_of(speaker), listed(value)) if "from" in fields else None
