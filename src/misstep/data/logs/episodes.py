"""A logged conversation as episodes, one for each turn of the user's."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product, takewhile
from typing import Any

from misstep.core.keys import digest
from misstep.core.values import one_line, shorten
from misstep.data.logs.conversations import Conversation, read_tool
from misstep.data.redaction import Redactor
from misstep.data.references import Results
from misstep.data.results import observation_of, value_of
from misstep.types.answers import answer_from, is_question
from misstep.types.cost import Cost
from misstep.types.episode import (
    Attempt,
    Episode,
    Observation,
    Origin,
    Outcome,
    Step,
    Stop,
    call_in,
    result_message,
)
from misstep.types.messages import ASSISTANT, SYSTEM, TOOL, USER, Message, Status, ToolCall
from misstep.types.plan import Call
from misstep.types.settings import Format
from misstep.types.task import Task

CHARS_PER_TOKEN = 4
NO_RESULT = "the log has no result for this call"


@dataclass
class _Exchange:
    """An exchange is a goal, and all that the agent did about it."""

    goal: str
    replies: list[Message] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    is_estimated: bool = False


def episodes_of(
    place: str,
    talk: Conversation,
    redactor: Redactor | None = None,
    counts: Counter[str] | None = None,
    only_last: bool = False,
) -> Iterator[Episode]:
    counts = Counter() if counts is None else counts
    results, exchanges = _paired(talk.messages + talk.later_results, counts), _exchanges(talk)
    values = {key: value_of(result.text) for key, result in results.items()}
    clean: Callable[[Any], Any] = redactor.clean if redactor else lambda value: value
    if redactor:
        texts = [message.text for message in talk.messages if message.role != TOOL]
        redactor.learn(
            [
                texts,
                [call.arguments for message in talk.messages for call in message.calls],
                [*values.values()],
            ]
        )
    tools = [redactor.clean_tool(tool) if redactor else tool for tool in map(read_tool, talk.tools) if tool]
    system = "\n\n".join(
        dict.fromkeys(clean(message.text) for message in talk.messages if message.role == SYSTEM)
    )
    score = (
        None if talk.unread and talk.score == 1 else talk.score
    )  # What was left out may be what solved it.
    success = None if score is None else score == 1
    before_user = takewhile(lambda message: message.role != USER, talk.messages)
    messages = [Message(SYSTEM, system)] * bool(system)
    messages += [Message(ASSISTANT, clean(m.text)) for m in before_user if m.role == ASSISTANT and m.text]
    for number, exchange in enumerate(exchanges, 1):
        goal, opening = clean(exchange.goal), len(messages)
        log = _Log(goal)
        messages.append(Message(USER, goal))
        for reply in exchange.replies:
            log.add(steps := [_seen(c, results.get(id(c)), values.get(id(c)), clean) for c in reply.calls])
            messages += [
                Message(ASSISTANT, clean(reply.text), [*map(call_in, steps)]),
                *map(result_message, steps),
            ]
        assign_outcomes(log.steps)
        counts["calls with no result"] += sum(step.error == NO_RESULT for step in log.steps)
        if only_last and number < len(exchanges):
            continue
        words = messages[-1].text if messages[-1].role == ASSISTANT else ""
        episode = Episode(
            id=f"{place}#{number}",
            task=Task(id=digest(goal), goal=goal, setup=clean(talk.setup)),
            strategy="imported",
            origin=Origin(
                place=place,
                tools=tools,
                reply=words,
                is_labelled=score is not None,
                is_partial=bool(talk.unread),
                is_estimated=exchange.is_estimated,
            ),
            format=Format.NATIVE,
            opening=opening,
            steps=log.steps,
            attempts=log.attempts(success),
            cost=exchange.cost,
            stop=Stop.FINISHED if words else Stop.PAUSED,
            success=success,
            score=score,
        )
        episode.messages = list(messages)  # Set late, so that earlier turns are not validated again.
        yield episode


def last_turn(talk: Conversation, counts: Counter[str] | None = None) -> Episode:
    """Read a conversation that is under way as the episode of its last user message."""
    return next(episodes_of("messages", talk, counts=counts, only_last=True))


def may_be_solved(episode: Episode) -> bool:
    """Return whether an episode is a success or, with no label, shows no sign of failing.

    That takes calls and a reply with no error left standing, or a question for the user.
    """
    if episode.success is not None or not episode.origin:
        return bool(episode.success)
    last = {step.tool: step for step in episode.steps}
    has_replied = bool(episode.reply) if episode.steps else is_question(answer_from(episode.reply))
    return has_replied and not episode.origin.is_partial and all(step.ok for step in last.values())


def _paired(messages: list[Message], counts: Counter[str]) -> dict[int, Message]:
    """Return each call's result, by the call's `id()`. Logs reuse their own ids, or have none."""
    results: dict[int, Message] = {}
    by_id: dict[str, deque[ToolCall]] = {}
    # The latest calls wait under their name and under "", and again among those that have no id.
    by_name: dict[tuple[str, bool], deque[ToolCall]] = {}
    for message in messages:
        if message.calls:
            by_name = defaultdict(deque)
            by_id |= {call.id: deque() for call in message.calls}
            for call in message.calls:
                by_id[call.id].append(call)
                for key in product({"", call.name}, {False, not call.id}):
                    by_name[key].append(call)
        elif message.role == TOOL:
            is_named = message.call_id and message.call_id in by_id
            waiting = (
                by_id[message.call_id] if is_named else by_name.get((message.name, bool(message.call_id)))
            )
            while waiting and id(waiting[0]) in results:
                waiting.popleft()
            if waiting:
                results[id(waiting.popleft())] = message
            else:
                counts["results with no call"] += 1
    return results


def _exchanges(talk: Conversation) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    read = len(str(talk.tools)) if talk.tools else 0
    for message in talk.messages:
        size = len(message.text) + sum(len(call.name) + len(str(call.arguments)) for call in message.calls)
        if message.role == USER and exchanges and not exchanges[-1].cost.model_calls:
            exchanges[-1].goal += f"\n{message.text}"
        elif message.role == USER:
            exchanges.append(_Exchange(message.text))
        elif message.role == ASSISTANT and exchanges:
            exchange = exchanges[-1]
            exchange.cost.add_call(*message.usage or (read // CHARS_PER_TOKEN, size // CHARS_PER_TOKEN))
            exchange.cost.tool_calls += len(message.calls)
            exchange.is_estimated |= not message.usage
            exchange.replies += [message] if message.calls or message.text else []
        read += size
    return exchanges


def _seen(call: ToolCall, result: Message | None, value: Any, clean: Callable[[Any], Any]) -> Step:
    arguments, written = clean(call.arguments), ""
    if isinstance(arguments, str):
        written = f"{call.name}({shorten(one_line(arguments), 200)})"
        arguments = {}
        seen = Observation(status=Status.INVALID, error="the arguments are not a JSON object")
    elif result:
        seen = observation_of(clean(value), not result.status.ok if result.status else None)
    else:
        seen = Observation(status=Status.UNKNOWN, error=NO_RESULT)
    return Step(number=0, attempt=0, call=written, tool=call.name, arguments=arguments, **vars(seen))


def assign_outcomes(steps: list[Step]) -> None:
    """Set each step's outcome, as far as it can be told with no grader."""
    made: dict[str, Step] = {}
    for step in steps:
        if not step.ok:
            step.outcome, step.explanation = Outcome.of_failure(step.status), step.error
        elif (first := made.setdefault(digest(step.tool, step.arguments, step.result), step)) is not step:
            step.outcome, step.explanation = Outcome.REPEATED, f"the same as step {first.number}"
        else:
            step.outcome, step.explanation = Outcome.PROGRESS, "it ran without an error"


class _Log:
    """This numbers a turn's steps and groups them into attempts. An attempt lasts until a call fails."""

    def __init__(self, goal: str) -> None:
        self.steps: list[Step] = []
        self._results, self._attempt = Results(goal), 0

    def add(self, batch: list[Step]) -> None:
        for step in batch:
            step.number, step.attempt = len(self.steps) + 1, self._attempt
            if not step.call:
                call = Call(step.number, step.tool, kwargs=self._results.traced(step.arguments))
                step.call, step.uses = str(call), call.uses
            self.steps.append(step)
        for step in batch:  # Calls made together cannot have used each other's results.
            self._results.add(step.number, step.result)
        self._attempt += not all(step.ok for step in batch)

    def attempts(self, success: bool | None) -> list[Attempt]:
        count = self.steps[-1].attempt + 1 if self.steps else 0
        return [Attempt(index=index, success=index == count - 1 and success) for index in range(count)]
