"""The native format's prompts: the conversation itself, with the tools, for the model's own chat template."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from misstep.core.values import shorten
from misstep.render.log import NOT_RUN_AGAIN, fewer
from misstep.render.shortening import result_limits, shorten_result
from misstep.types.answers import DONE
from misstep.types.episode import Episode, Prompt, Step, Turn
from misstep.types.messages import ASSISTANT, REVIEW, SYSTEM, TOOL, USER, Message, Status
from misstep.types.reflection import Reflection
from misstep.types.settings import AgentSettings
from misstep.types.tools import ENDINGS, Detail, Tool

ANNOTATIONS = ("title", "description", "default", "examples")
"""These keys of a schema only inform. All but the title are shown with `tool_detail: full`."""


def native_prompts(settings: AgentSettings, episode: Episode, tools: Iterable[Tool]) -> Iterator[Prompt]:
    """Yield the prompt in full, then ever more compact forms of it. The tools and the goal are never cut.

    While it fits, each turn's prompt extends the last. After that results are shortened, and then the
    oldest turns and calls are dropped.
    """
    schemas = [tool_schema(tool, settings.tool_detail) for tool in tools]
    context, goal = episode.context, episode.messages[episode.opening]
    rest = episode.messages[episode.opening + 1 :]

    def prompt(messages: Iterable[Message], limit: int | None) -> Prompt:
        return chat_prompt(episode.system, schemas, messages, limit, episode.turns)

    limit = settings.max_result_chars
    for limit in result_limits(settings.max_result_chars, [message.result for message in context + rest]):
        yield prompt([*context, goal, *rest], limit)
    turns = [place for place, message in enumerate(context) if message.role == USER] + [len(context)]
    for dropped in fewer(len(turns) - 1) if context else ():
        yield prompt([*context[turns[dropped] :], goal, *rest], limit)
    replies = [place for place, message in enumerate(rest) if message.role == ASSISTANT]
    for dropped in filter(None, fewer(max(0, len(replies) - 1))):
        note = Message(USER, f"(Your first {dropped} replies and their results are left out.)")
        yield prompt([goal, note, *rest[replies[dropped] :]], limit)


def chat_prompt(
    system: str,
    schemas: list[dict[str, Any]],
    messages: Iterable[Message],
    limit: int | None,
    turns: Sequence[Turn] = (),
) -> Prompt:
    """Write messages in OpenAI's shape. One that this model sampled also has its `sampled` text and `ids`."""
    prompt: Prompt = [{"role": SYSTEM, "content": system, "tools": schemas}]
    # Nine letters and digits, which is what Mistral's templates demand.
    call_ids, result_ids = ((f"call{number:05d}" for number in count()) for _ in range(2))
    for message in messages:
        if message.role == TOOL:
            about = {"tool_call_id": next(result_ids), "name": message.name}
            prompt.append({"role": TOOL, "content": _result_text(message, limit), **about})
        elif message.role == ASSISTANT:
            prompt.append(assistant_entry(message, call_ids))
            turn = turns[message.turn] if message.turn is not None and turns else None
            if turn and turn.prompt_tokens and not turn.model:
                prompt[-1] |= {"sampled": turn.text, "ids": turn.ids}
        elif prompt[-1]["role"] == USER:  # Some templates refuse two in a row.
            prompt[-1]["content"] += f"\n\n{message.text}"
        else:
            if message.role == USER and prompt[-1]["role"] == TOOL:  # A solution's turn has no closing words.
                prompt.append({"role": ASSISTANT, "content": DONE})
            prompt.append({"role": USER, "content": message.text})
    return prompt


def assistant_entry(message: Message, call_ids: Iterator[str] | None = None) -> dict[str, Any]:
    calls = [
        {
            "id": next(call_ids) if call_ids else "call00000",
            "type": "function",
            "function": {
                "name": call.name or "unknown",
                "arguments": call.arguments if isinstance(call.arguments, dict) else {},
            },
        }
        for call in message.calls
    ]
    return {"role": ASSISTANT, "content": message.text} | ({"tool_calls": calls} if calls else {})


def tool_schema(tool: Tool, detail: Detail) -> dict[str, Any]:
    description = tool.description if detail == "full" else tool.summary if detail == "summaries" else ""
    parameters = _without(tool.parameters, ANNOTATIONS[:1] if detail == "full" else ANNOTATIONS)
    function = {"name": tool.name, "description": description, "parameters": parameters or {"type": "object"}}
    line = {"line": tool.signature(detail)} if detail == "compact" else {}
    return {"type": "function", "function": function} | line


def system_and_tools(first: dict[str, Any]) -> tuple[str, list[dict[str, Any]]]:
    """Return what a trained model's template is given. Compact tools are lines of the system prompt."""
    if lines := [tool["line"] for tool in first["tools"] if "line" in tool]:
        return "\n".join([first["content"], "", "Tools:", *lines]).lstrip("\n"), []
    return first["content"], first["tools"]


def review_message(reflection: Reflection, steps: Sequence[Step]) -> Message:
    """Put a reflection to the planner, which knows its calls by their tools and not by step numbers."""
    tool = next((step.tool for step in steps if step.number == reflection.step), "")
    where = f" in the call of {tool}" if tool and tool not in ENDINGS else ""
    cause = f"{reflection.cause.replace('_', ' ')}{where}. " if reflection.cause else ""
    return Message(REVIEW, f"Review of your work: {cause}To do: {reflection.advice or 'finish the task'}")


def _result_text(message: Message, limit: int | None) -> str:
    if message.status and not message.status.ok:
        return f"Error: {shorten(message.text, limit or len(message.text))}"
    text = "ok" if message.result is None else shorten_result(message.result, limit)
    text = json.loads(text) if text.startswith('"') else text  # Text is shown as the tool wrote it.
    return text + NOT_RUN_AGAIN * (message.status is Status.REUSED)


def _without(schema: Any, keys: Sequence[str]) -> Any:
    """Drop these annotations from a schema, but no argument that has such a name."""
    if isinstance(schema, list):
        return [_without(item, keys) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {name: item for name, item in schema.items() if name not in keys}
    for name in kept.keys() & {"items", "anyOf", "oneOf", "allOf", "additionalProperties"}:
        kept[name] = _without(kept[name], keys)
    if isinstance(kept.get("properties"), dict):
        kept["properties"] = {name: _without(item, keys) for name, item in kept["properties"].items()}
    return kept
