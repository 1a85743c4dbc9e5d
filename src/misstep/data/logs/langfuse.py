"""Langfuse's traces, and generations that are exported alone."""

from typing import Any

from misstep.data.literals import decoded
from misstep.data.logs.format import (
    Fields,
    LogFormat,
    fields_of,
    first,
    listed,
)
from misstep.types.messages import ASSISTANT, TOOL, USER

GENERATION = "GENERATION"


class Langfuse(LogFormat):
    name = "Langfuse"

    def requests(self, record: Fields) -> list[Fields] | None:
        if "trace_id" in record and "type" in record:
            if record["type"] != GENERATION:
                raise ValueError("a Langfuse observation that is no generation, and so holds no conversation")
            return [_request(record)]
        if "input" not in record or not record.keys() & {"observations", "scores", "html_path", "project_id"}:
            return None
        observations = map(fields_of, listed(record.get("observations")))
        generations = [each for each in observations if each.get("type") == GENERATION and "input" in each]
        scores = {
            str(score.get("name")): score.get("value")
            for score in map(fields_of, listed(record.get("scores")))
        }
        shared = {
            "session_id": record.get("session_id"),
            "metadata": fields_of(record.get("metadata")) | fields_of(scores),
        }
        return [_request(each) | shared for each in generations or [record]]


def _request(call: Fields) -> Fields:
    """Return a generation or a trace as a request with its response. Each is as the integration logged it."""
    sent, output = decoded(call.get("input")), decoded(call.get("output"))
    counts = fields_of(first(call, "usage_details", "usage"))
    usage = {"input_tokens": counts.get("input"), "output_tokens": counts.get("output")}
    if isinstance(sent, str):
        sent = [{"role": USER, "content": sent}]
    if isinstance(sent, list):  # LangChain's handler lists each tool as a message.
        tools = [tool for entry in sent if (tool := _listed_tool(entry))]
        sent = {"messages": [entry for entry in sent if not _listed_tool(entry)], "tools": tools}
    if isinstance(whole := fields_of(output).get("messages"), list):  # A graph's last state.
        return {"messages": whole}
    if isinstance(output, str):
        output = {"role": ASSISTANT, "content": output}
    is_response = fields_of(output).keys() & {"choices", "candidates", "output"}
    return {
        "request": sent,
        "response": output if is_response else {"output": listed(output)},
        "usage": usage,
    }


def _listed_tool(entry: Any) -> Any:
    fields = fields_of(entry)
    content = fields.get("content") if fields.get("role") == TOOL and "tool_call_id" not in fields else None
    return content if isinstance(content, dict) and content.keys() & {"function", "input_schema"} else None
