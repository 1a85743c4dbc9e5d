"""Answering one request, as the whole agent or as one of its roles."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from misstep.core.errors import UserError
from misstep.core.values import as_data, as_json
from misstep.data.logs.episodes import last_turn
from misstep.render.native import chat_prompt, tool_schema
from misstep.serve import shaping
from misstep.serve.asked import Asked, Reply
from misstep.serve.call_ids import plain_id
from misstep.serve.client_tools import Offer
from misstep.serve.meter import Meter
from misstep.serve.moves import next_move
from misstep.serve.pair import Runtime
from misstep.types.episode import CRITIC, FINAL_CRITIC, LARGE, PLANNER, Episode, Stop
from misstep.types.messages import SYSTEM, USER, ToolCall
from misstep.types.protocols import Paused, Request
from misstep.types.settings import Format
from misstep.types.task import Cannot

AGENT = "misstep"


async def answer(runtime: Runtime, asked: Asked, send: Callable[[str], object] | None = None) -> Reply:
    """Return the reply. `send` is given its text piece by piece, as soon as no role can take a piece back."""
    meter, offer = Meter(asked, send), Offer(asked.talk.tools, runtime.known, asked.choice.allowed)
    if asked.choice.is_required and not offer.tools:
        raise UserError("`tool_choice` requires a call, but there are no `tools`.")
    streams = bool(send) and asked.schema is None and not asked.choice.is_required
    reply = None
    with suppress(Paused):
        reply = await (_as_agent if asked.model == AGENT else _as_role)(runtime, offer, meter, streams)
    reply = Reply(meter.words) if reply is None or meter.is_spent else reply
    for call in reply.calls:
        call.name = offer.client_names.get(call.name, call.name)
    return meter.close(reply)


async def _as_agent(runtime: Runtime, offer: Offer, meter: Meter, streams: bool) -> Reply:
    has_judge = CRITIC in runtime.loop.strategy.roles or runtime.policies.keys() & {
        FINAL_CRITIC,
        *LARGE.values(),
    }
    streams = streams and runtime.config.format is Format.NATIVE and not has_judge
    move = await next_move(runtime, offer, meter, meter.around(runtime.policies, streams))
    episode = move.episode
    if wanted := move.env.wanted[: None if meter.asked.is_parallel else 1]:
        ids = runtime.recent.new_ids(move.before.up_to(episode), len(wanted))
        return Reply(meter.words, [ToolCall(key, *call) for key, call in zip(ids, wanted, strict=True)])
    runtime.keep(episode, move.env)
    reply = Reply(_final_text(episode), about=outcome_of(episode))
    if episode.reply and (turn := episode.messages[-1].turn) is not None:
        reply.cut = episode.turns[turn].cut
    return await _shaped(runtime, offer, meter, episode, reply) if episode.has_ended else reply


async def _as_role(runtime: Runtime, offer: Offer, meter: Meter, streams: bool) -> Reply:
    """Answer with one role's bare adapter. Given tool calls, the critic reviews them."""
    asked, role, settings = meter.asked, meter.asked.model, runtime.config.agent
    messages, logged = asked.talk.messages, last_turn(offer.renamed(asked.talk))
    if role == CRITIC and any(message.calls for message in messages):
        episode = await runtime.review(logged)
        reflection, meter.read, meter.written = (
            episode.reflections[-1],
            episode.cost.prompt_tokens,
            episode.cost.completion_tokens,
        )
        return Reply(str(reflection), about=reflection.model_dump(mode="json") | {"score": reflection.score})
    system = "\n".join(message.text for message in messages if message.role == SYSTEM)
    user = "\n".join(message.text for message in messages if message.role != SYSTEM)
    prompt = as_data([{"role": SYSTEM, "content": system}, {"role": USER, "content": user}])
    if role == PLANNER and runtime.config.format is Format.NATIVE:
        schemas = [tool_schema(tool, settings.tool_detail) for tool in offer.tools.values()]
        prompt = chat_prompt(
            logged.system, schemas, logged.messages[bool(logged.system) :], settings.max_result_chars
        )
    limit = asked.max_tokens or (
        settings.max_plan_tokens if role == PLANNER else settings.max_reflection_tokens
    )
    if not (policy := meter.around(runtime.policies, streams)[role]).fits(prompt, limit):
        raise UserError(f"The messages and {limit} new tokens do not fit in the context. Shorten either.")
    [turn] = await policy.complete([Request(role, prompt, limit)])
    if turn.message and turn.message.calls and all(call.name for call in turn.message.calls):
        calls = turn.message.calls[: None if asked.is_parallel else 1]
        return Reply(turn.message.text, [ToolCall(plain_id(), call.name, call.arguments) for call in calls])
    logged.stop = Stop.FINISHED
    return await _shaped(runtime, offer, meter, logged, Reply(turn.text, cut=turn.cut))


async def _shaped(runtime: Runtime, offer: Offer, meter: Meter, episode: Episode, reply: Reply) -> Reply:
    """Give a reply in words the form that the request demands. A failure is not dressed up as a result."""
    asked, settings = meter.asked, runtime.config.agent
    if not asked.choice.is_required and asked.schema is None:
        return reply
    policy = meter.around(runtime.policies)[PLANNER]
    has_failed, is_named = episode.status != "completed", asked.choice.allowed is not None
    if not asked.choice.is_required:
        if asked.schema is not None and not has_failed:
            value = await shaping.as_schema(policy, settings, episode, asked.schema)
            return Reply(as_json(value), about=reply.about)
    elif tools := shaping.closing_tools(episode, offer.tools, runtime.known, is_named):
        has_written = any(step.may_have_written for step in episode.steps)
        is_output = has_written or not tools[0].read_only
        if is_named or not (has_failed and is_output):
            call = await shaping.as_call(policy, settings, episode, tools)
            return Reply(calls=[ToolCall(plain_id(), *call)], about=reply.about)
    return Reply(reply.text, is_refusal=True, about=reply.about)


def outcome_of(episode: Episode) -> dict[str, Any]:
    return {
        "status": episode.status,
        "answer": episode.answer,
        "declined": isinstance(episode.answer, Cannot),
        "stop": str(episode.stop),
        "reason": episode.reason,
    }


def _final_text(episode: Episode) -> str:
    if episode.format is Format.NATIVE and episode.stop in (Stop.FINISHED, Stop.ASKED) and episode.reply:
        return episode.reply
    value = episode.answer
    text = "" if value is None else value if isinstance(value, str) else as_json(value)
    if episode.status == "completed":
        return text or "Done."
    return f"{episode.status.capitalize()}: {text or episode.reason or episode.stop}"
