"""Tools that the client runs: their results come from the conversation, and a new call pauses the episode."""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

from misstep.backends.endpoints import NOT_IN_NAMES
from misstep.core.errors import UserError
from misstep.core.keys import digest
from misstep.core.values import shorten
from misstep.data.logs.conversations import Conversation, read_tool
from misstep.envs.alignment import aligned, check_arguments
from misstep.types.episode import Episode, Observation, Step, result_message
from misstep.types.messages import TOOL, Message, Status
from misstep.types.protocols import Environment, Invocation, Paused
from misstep.types.tools import Tool

LEARNED = ("result_fields", "routine", "read_only", "idempotent")


class Offer:
    """These are a request's tools as the bundle knows them: by its names, with its marks and in its order."""

    def __init__(self, given: list[Any], known: dict[str, Tool], allowed: Sequence[str] | None) -> None:
        # Many clients allow no dot in a name.
        self._aliases = {NOT_IN_NAMES.sub("_", name): name for name in known} | {name: name for name in known}
        self.client_names: dict[str, str] = {}
        tools = {}
        for number, schema in enumerate(given):
            if not (tool := read_tool(schema)):
                raise UserError(f"`tools[{number}]` needs a `name`, and its schema as an object.")
            function, name = schema.get("function", schema), self._aliases.get(tool.name, tool.name)
            tools[name] = (
                _as_known(tool, known[name], bool(function.get("strict"))) if name in known else tool
            )
            self.client_names[name] = function.get("name", name)
        names = set(self.client_names.values())
        if missing := [name for name in allowed or () if name not in names]:
            raise UserError(f"`tool_choice` names `{shorten(missing[0], 80)}`, which is not in `tools`.")
        self.tools = {
            name: tools[name]
            for name in [*known, *tools]
            if name in tools and (allowed is None or self.client_names[name] in allowed)
        }

    def renamed(self, talk: Conversation) -> Conversation:
        def own(message: Message) -> Message:
            calls = [replace(call, name=self._aliases.get(call.name, call.name)) for call in message.calls]
            return replace(message, calls=calls, name=self._aliases.get(message.name, message.name))

        return replace(talk, messages=[*map(own, talk.messages)])


def _as_known(tool: Tool, known: Tool, is_strict: bool) -> Tool:
    changes = {key: getattr(known, key) for key in ("name", *LEARNED)}
    if is_strict:  # A strict schema has to call every argument required.
        required = [name for name in tool.required if name in known.required or name not in known.properties]
        changes["parameters"] = tool.parameters | {"required": required}
    return tool.model_copy(update=changes)


class ClientTools:
    def __init__(
        self, tools: dict[str, Tool], messages: list[Message], made: list[Step], aligns: bool
    ) -> None:
        self.tools, self.messages, self._aligns = tools, messages, aligns
        self.made = deque(made)
        """The conversation has these calls, which the episode has yet to make."""
        self.wanted: list[Invocation] = []

    async def begin_attempt(self) -> None:
        pass

    async def run(self, calls: Sequence[Invocation]) -> list[Observation]:
        seen = [self._observe(*call) for call in calls]
        if self.wanted:
            raise Paused
        return [observation for observation in seen if observation]

    def copy(self) -> AbstractAsyncContextManager[Environment]:
        raise UserError(
            "This strategy searches on copies, and a client's tools have none. Serve with strategy=reflect."
        )

    def _observe(self, name: str, arguments: dict[str, Any]) -> Observation | None:
        tool = self.tools[name]
        if self._aligns:
            try:
                check_arguments(tool, arguments := aligned(arguments, tool.parameters | {"type": "object"}))
            except ValueError as error:
                return Observation(status=Status.INVALID, error=str(error))
        if not self.made:
            self.wanted.append((name, arguments))
            return None
        if action_of(self.made[0].tool, self.made[0].arguments) != action_of(name, arguments):
            raise Paused("the conversation has another call")
        return _seen(self.made.popleft(), tool)


def as_if_made(logged: Episode, tools: dict[str, Tool]) -> Episode:
    """Give a conversation's steps the marks and results that they would have in the agent's own episode."""
    for step in logged.steps:
        tool = tools.get(step.tool) or Tool(name=step.tool)
        seen, step.read_only, step.routine = _seen(step, tool), tool.read_only, tool.routine
        step.status, step.result, step.error = seen.status, seen.result, seen.error
    results, start = map(result_message, logged.steps), logged.opening + 1
    logged.messages[start:] = [next(results) if m.role == TOOL else m for m in logged.messages[start:]]
    return logged


def action_of(name: str, arguments: Any) -> str:
    return digest(name, _plain(arguments))


def _seen(step: Step, tool: Tool) -> Observation:
    if step.status is Status.TIMEOUT:
        return Observation.timed_out(tool.repeatable)
    label, _, rest = step.error.partition(": ")  # The log adds `error:` itself.
    error = rest if rest and label.lower() == "error" else step.error
    return Observation(status=step.status, result=step.result, error=error).as_seen_by(tool)


def _plain(value: Any) -> Any:
    """Turn whole floats into integers, since a client may write 2.0 back as 2."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
