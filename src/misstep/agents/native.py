"""An attempt in the native format: the planner calls, reads and goes on, until an error or a reply in words.

Solutions are written as plans, so a script's plan is played as the conversation that would have made it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from typing import Any

from misstep.agents.state import EpisodeState
from misstep.agents.transcript import Question
from misstep.core.values import as_json
from misstep.data.references import Results
from misstep.render.grounding import unseen_ids, visible_text
from misstep.render.native import native_prompts, review_message
from misstep.types.answers import answer_from, is_question, words_for
from misstep.types.episode import PLANNER, Episode, Step, Stop, answer_in
from misstep.types.messages import ASSISTANT, USER, Message, ToolCall
from misstep.types.plan import Call, Plan, parse_plan, render_plan
from misstep.types.protocols import Halt
from misstep.types.reflection import Reflection
from misstep.types.task import Cannot
from misstep.types.tools import ANSWER, CANNOT, ENDINGS, Tool

SAME_STEPS = 3
MALFORMED = "this tool call could not be read. Write a tool's name, and its arguments as one JSON object"
CUT = "this tool call was cut off at the token limit, so it was not run"


async def open_attempt(state: EpisodeState, advice: Reflection | None) -> Plan:
    """Put any advice to the planner, and return the calls of its next reply."""
    messages = state.episode.messages
    if advice or messages[-1].role == ASSISTANT:  # After its own reply, it has to be told to go on.
        review = review_message(advice or Reflection(), state.episode.steps)
        messages += [review] if review != messages[-1] else []
    return await _next_calls(state, continues=False)


async def run_attempt(state: EpisodeState, plan: Plan, turn: int | None) -> tuple[Plan, Plan, bool]:
    """Return the last calls, those of them that failed or never ran, and whether the attempt ran to its end.

    `turn` is the one that wrote `plan`. There is none for calls that are being retried.
    """
    episode, settings = state.episode, state.settings
    steps_before, replies = len(episode.steps), 0
    try:
        while True:
            message = _message_of(episode, turn, plan)
            is_reply = bool(message and not message.calls)
            if (
                message
                and is_reply
                and (words := await state.user.reply(state.transcript, episode, message.text))
            ):
                state.hear(message, Message(USER, words))
                steps_before, replies = len(episode.steps), 0
            else:
                later = turn if turn is not None and episode.turns[turn].continues else None
                unfinished, replies = await state.run(plan, later, message), replies + 1
                if is_reply and _only_asks(episode):
                    raise Halt(Stop.ASKED, "the agent asked the user a question")
                if unfinished or is_reply or replies == settings.max_turns:
                    return plan, unfinished, not unfinished
                check_repeats(state, episode.steps[steps_before:])
                if len(episode.steps) - steps_before > settings.max_plan_steps:
                    return plan, [], False
            plan, turn = await _next_calls(state, continues=True), len(episode.turns) - 1
    finally:
        state.transcript.skip_rest()


def _only_asks(episode: Episode) -> bool:
    """Return whether the agent only asks, having changed nothing.

    A critic could only push it into a guess.
    """
    *calls, reply = episode.steps
    has_changed = any(step.ok and not step.read_only and step.tool not in ENDINGS for step in calls)
    return is_question(answer_in([reply])) and not has_changed


def check_repeats(state: EpisodeState, steps: Sequence[Step]) -> None:
    """Stop an attempt whose last few steps made one repeatable call, with one result."""
    last = steps[-SAME_STEPS:]
    is_same = len(last) == SAME_STEPS and len({(step.action, as_json(step.result)) for step in last}) == 1
    if is_same and state.shelf.tools[last[0].tool].repeatable:
        raise Halt(Stop.LOOPING, f"one call gave the same result {SAME_STEPS} times in a row")


async def _next_calls(state: EpisodeState, continues: bool) -> Plan:
    written = _perform(state, continues)
    role, limit = state.playing(PLANNER), state.settings.max_plan_tokens
    forms = native_prompts(state.settings_of(role), state.episode, state.shelf.shown())
    turn = await state.ask(Question(role, forms, limit, None, stepwise=True, continues=continues))
    turn.message = turn.message or Message(ASSISTANT, turn.text)
    return written if written and turn.message.calls else calls_in(turn.message, turn.cut, state)


def calls_in(message: Message, is_cut: bool, state: EpisodeState) -> Plan:
    """Read a reply as a plan. A value that came from an earlier result becomes a reference to it."""
    start = state.executor.next_number
    if not message.calls:
        answer = answer_from(message.text)
        is_refusal = isinstance(answer, Cannot)
        return [Call(start, CANNOT, [str(answer)]) if is_refusal else Call(start, ANSWER, [answer])]
    results, plan = Results(state.goal), []
    for step in state.episode.steps:
        results.add(step.number, step.result)
    for line, made in enumerate(message.calls):
        call = Call(start + line, made.name, line=line)
        if isinstance(made.arguments, str):
            problem = CUT if is_cut and made is message.calls[-1] else MALFORMED
            plan.append(replace(call, problem=problem, source=made.arguments or "(empty)"))
        elif made.name in ENDINGS:  # They are not offered: a native reply ends in words.
            plan.append(replace(call, problem=f"no tool `{made.name}`. Reply in words", source=made.name))
        else:
            plan.append(replace(call, kwargs=results.traced(made.arguments)))
    return plan


def _message_of(episode: Episode, turn: int | None, plan: Plan) -> Message | None:
    """Return the reply that holds these calls, unless they are retried or a strategy changed them."""
    message = None if turn is None else episode.turns[turn].message
    if message and (len(message.calls) or 1) == len(plan):
        return replace(message, turn=turn)
    return None


def _perform(state: EpisodeState, continues: bool) -> Plan:
    """If a written plan is next in the script, make a reply of its first calls, and return those."""
    if (text := state.transcript.written_plan(continues)) is None:
        return []
    plan = parse_plan(text, state.executor.next_number)
    state.shelf = state.shelf.keeping(call.tool for call in plan)
    results = {step.number: step.result for step in state.episode.steps if step.ok}
    count = 0
    for call in takewhile(lambda call: call.tool not in ENDINGS, plan[: before_unseen_id(state, plan)]):
        if count and call.uses and max(call.uses) >= plan[0].number:
            break
        count, tool = count + 1, state.shelf.tools.get(call.tool)
        if call.looks or (tool and tool.read_only and not state.settings.max_turns):
            break
    if count:
        calls = [replace(call, line=line) for line, call in enumerate(plan[:count])]
        message = Message(ASSISTANT, calls=[_as_made(call, state.shelf.tools, results) for call in calls])
        state.transcript.rewrite(render_plan(calls), PLANNER, [render_plan(plan[count:])], message)
        return calls
    value = None
    for ending in plan:
        arguments = _as_made(ending, ENDINGS, results).arguments
        value = next(iter(arguments.values()), "") if isinstance(arguments, dict) else arguments
        value = Cannot(value) if ending.tool == CANNOT else value
    state.transcript.rewrite(words := words_for(value), PLANNER, [], Message(ASSISTANT, words))
    return []


def before_unseen_id(state: EpisodeState, plan: Plan) -> int:
    """Count the calls that can be written now: those before one whose id only their results could show."""
    if len(plan) < 2:
        return len(plan)
    tools = state.shelf.tools
    visible = cache(partial(visible_text, state.episode.messages, tools.values()))
    arguments = (_as_made(call, tools, None).arguments for call in plan)
    waiting = (count for count, named in enumerate(arguments) if count and unseen_ids(named, visible))
    return next(waiting, len(plan))


def _as_made(call: Call, tools: Mapping[str, Tool], results: Mapping[int, Any] | None) -> ToolCall:
    """Name the call's arguments and, given results, put their values in place of its references."""
    if call.problem:
        return ToolCall("", call.tool, call.source)
    if results is not None:
        with suppress(ValueError):  # A plan that was broken on purpose may refer to nothing.
            call = call.with_references(lambda reference: reference.follow(results))
        call = call.with_references(str)
    names = tools[call.tool].properties if call.tool in tools else ()
    return ToolCall("", call.tool, dict(zip(names, call.args, strict=False)) | call.kwargs)
