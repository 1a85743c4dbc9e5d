"""Answering one chat request.

The client runs the tools. So the episode is played again from the top on what the conversation holds, and
pauses at the first calls that it has no results for.
"""

import secrets
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from misstep.core import limits
from misstep.core.errors import UserError
from misstep.core.keys import digest
from misstep.core.values import as_data, as_json
from misstep.data.log_episodes import last_turn
from misstep.data.log_messages import Conversation, read_conversation, read_tool
from misstep.envs.alignment import aligned, check_arguments
from misstep.render.native import chat_prompt, tool_schema
from misstep.serve.call_ids import PREFIX, CarriedTurns, carried_in, new_ids
from misstep.serve.pair import Runtime
from misstep.types.episode import CRITIC, PLANNER, Episode, Observation, Step, Stop
from misstep.types.messages import SYSTEM, USER, Message, Status
from misstep.types.protocols import Environment, Invocation, Paused, Request, Unavailable
from misstep.types.settings import Format
from misstep.types.task import Cannot
from misstep.types.tools import Tool


class ChatRequest(BaseModel):
    """A chat request is read for these fields. Others, such as `top_p`, are ignored."""

    model: str
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = Field(default=None, max_length=limits.TOOLS)
    tool_choice: Literal["auto"] | None = None
    parallel_tool_calls: bool | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: Literal[1] | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None


@dataclass
class Reply:
    content: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    tokens: tuple[int, int] = (0, 0)
    """These count the tokens read and written for this request."""
    cut: bool = False
    about: dict[str, Any] = field(default_factory=dict)


async def as_agent(runtime: Runtime, request: ChatRequest) -> Reply:
    logged, before = _so_far(_conversation(request))
    tools, names = _tools(request.tools or [], runtime.known)
    task = runtime.task_in(logged)
    env = _ClientTools(tools, task.messages, logged.steps, runtime.config.agent.align_arguments)
    replayed = {"script": before.turns, **{key: value for key, value in before if key != "turns"}}
    episode = await runtime.run(runtime.spec(task, key=task.id, **replayed), env)
    if episode.stop is Stop.BROKEN:
        raise Unavailable(episode.excluded)
    if episode.stop is Stop.OUT_OF_CONTEXT and not episode.turns:
        raise UserError("The system prompt, tools and last message do not fit in the context. Shorten them.")
    if episode.stop is Stop.PAUSED and not env.wanted:
        raise UserError(f"This conversation does not fit this agent ({episode.reason}). Start a new one.")
    old = [*before.turns, *before.asides, *filter(None, [before.checklist])]
    read = episode.cost.prompt_tokens - sum(turn.prompt_tokens for turn in old)
    reply = Reply(tokens=(read, episode.cost.completion_tokens - sum(t.completion_tokens for t in old)))
    if not env.wanted:
        reply.content, reply.about = _final_text(episode), outcome_of(episode)
        if episode.reply and (turn := episode.messages[-1].turn) is not None:
            reply.cut = episode.turns[turn].cut
        return reply
    if len(episode.turns) > len(before.turns) and (message := episode.turns[-1].message):
        reply.content = message.text or None  # Words that came before the calls.
    wanted = env.wanted[: 1 if request.parallel_tool_calls is False else None]
    for key, (name, arguments) in zip(
        new_ids(CarriedTurns.since(before, episode), len(wanted)), wanted, strict=True
    ):
        reply.tool_calls.append(_tool_call(key, names[name], arguments))
    return reply


async def as_role(runtime: Runtime, request: ChatRequest) -> Reply:
    """Answer with one role's bare adapter. Given tool calls, the critic reviews them."""
    role, messages = request.model, _conversation(request).messages
    if role == CRITIC and any(message.calls for message in messages):
        episode = await runtime.review(request.messages)
        reflection, cost = episode.reflections[-1], episode.cost
        about = reflection.model_dump(mode="json") | {"score": reflection.score}
        return Reply(str(reflection), tokens=(cost.prompt_tokens, cost.completion_tokens), about=about)
    system = "\n".join(message.text for message in messages if message.role == SYSTEM)
    user = "\n".join(message.text for message in messages if message.role != SYSTEM)
    prompt = as_data([{"role": SYSTEM, "content": system}, {"role": USER, "content": user}])
    settings, policy = runtime.config.agent, runtime.policies[role]
    names: dict[str, str] = {}
    if role == PLANNER and runtime.config.format is Format.NATIVE:
        (tools, names), talk = _tools(request.tools or [], runtime.known), last_turn(_conversation(request))
        schemas = [tool_schema(tool, settings.tool_detail) for tool in tools.values()]
        prompt = chat_prompt(
            talk.system, schemas, talk.messages[bool(talk.system) :], settings.max_result_chars
        )
    usual = settings.max_plan_tokens if role == PLANNER else settings.max_reflection_tokens
    limit = request.max_completion_tokens or request.max_tokens or usual
    if not policy.fits(prompt, limit):
        raise UserError(f"The messages and {limit} new tokens do not fit in the context. Shorten either.")
    [turn] = await policy.complete(
        [Request(role, prompt, limit, request.temperature or 0, secrets.token_hex(8))]
    )
    reply = Reply(turn.text, tokens=(turn.prompt_tokens, turn.completion_tokens), cut=turn.cut)
    if turn.message and turn.message.calls and all(call.name for call in turn.message.calls):
        reply.content = turn.message.text or None
        reply.tool_calls = [
            _tool_call(f"call_{secrets.token_hex(12)}", names.get(call.name, call.name), call.arguments)
            for call in turn.message.calls
        ]
    return reply


def outcome_of(episode: Episode) -> dict[str, Any]:
    return {
        "status": episode.status,
        "answer": episode.answer,
        "declined": isinstance(episode.answer, Cannot),
        "stop": str(episode.stop),
        "reason": episode.reason,
    }


class _ClientTools:
    def __init__(
        self, tools: dict[str, Tool], messages: list[Message], made: list[Step], aligns: bool
    ) -> None:
        self.tools, self.messages = tools, messages
        self.wanted: list[Invocation] = []
        self._made, self._aligns = deque(made), aligns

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
        if not self._made:
            self.wanted.append((name, arguments))
            return None
        step = self._made.popleft()
        if digest(step.tool, _plain(step.arguments)) != digest(name, _plain(arguments)):
            raise UserError(
                f"Tool call {step.number} is not the one that the agent made. Send messages back unchanged."
            )
        if step.status is Status.TIMEOUT:
            return Observation.timed_out(tool.repeatable)
        return Observation(status=step.status, result=step.result, error=_unlabelled(step)).as_seen_by(tool)


def _tool_call(key: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": key, "type": "function", "function": {"name": name, "arguments": as_json(arguments)}}


def _plain(value: Any) -> Any:
    """Turn whole floats into integers, since a client may write 2.0 back as 2."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unlabelled(step: Step) -> str:
    """Return a step's error without a leading `error:`, which the log adds itself."""
    label, _, rest = step.error.partition(": ")
    return rest if rest and label.lower() == "error" else step.error


def _conversation(request: ChatRequest) -> Conversation:
    try:
        return read_conversation(request.messages)
    except ValueError as error:
        raise UserError(f"`messages` cannot be read: {error}.") from None


def _so_far(talk: Conversation) -> tuple[Episode, CarriedTurns]:
    """Return the last user turn, and what its call ids carry. Earlier turns may be any model's work."""
    start = max(place for place, message in enumerate(talk.messages) if message.role == USER)
    ids = [call.id for message in talk.messages[start:] for call in message.calls]
    answered = {message.call_id for message in talk.messages[start:]}
    counts: Counter[str] = Counter()
    logged = last_turn(talk, counts)
    if counts["results with no call"]:
        raise UserError("A tool message answers a call that was never made, or one that has its result.")
    if missing := [number for number, call_id in enumerate(ids, 1) if call_id not in answered]:
        raise UserError(f"Tool call {missing[0]} has no result. Add a tool message with its `tool_call_id`.")
    if not all(call_id.startswith(PREFIX) for call_id in ids):
        raise UserError("A tool call's id is not this server's. Send ids back whole, or add a user message.")
    return logged, carried_in(ids)


def _tools(given: list[dict[str, Any]], known: dict[str, Tool]) -> tuple[dict[str, Tool], dict[str, str]]:
    """Return the client's tools in the order of training, and the client's own name for each."""
    tools, names = {}, {}
    for number, schema in enumerate(given):
        if not isinstance(schema.get("function"), dict) or not (tool := read_tool(schema)):
            raise UserError(
                f"`tools[{number}]` needs a `function` with a `name`, and `parameters` as an object."
            )
        kept = ("result_fields", "routine", "read_only", "idempotent") if tool.name in known else ()
        tools[tool.name] = tool.model_copy(update={key: getattr(known[tool.name], key) for key in kept})
        names[tool.name] = schema["function"].get("name", tool.name)
    return {name: tools[name] for name in [*known, *tools] if name in tools}, names


def _final_text(episode: Episode) -> str:
    if episode.format is Format.NATIVE and episode.stop in (Stop.FINISHED, Stop.ASKED) and episode.reply:
        return episode.reply
    answer = episode.answer
    text = "" if answer is None else answer if isinstance(answer, str) else as_json(answer)
    if episode.status == "completed":
        return text or "Done."
    return f"{episode.status.capitalize()}: {text or episode.reason or episode.stop}"
