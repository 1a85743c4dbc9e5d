"""The episode: the one record that training, evaluation, resuming and the report all read."""

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import takewhile
from operator import not_
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, field_serializer

from misstep.core.keys import digest
from misstep.types.answers import words_for
from misstep.types.calibration import Weighing
from misstep.types.cost import Cost
from misstep.types.messages import ASSISTANT, SYSTEM, TOOL, USER, Message, Status, ToolCall
from misstep.types.plan import Call
from misstep.types.reflection import Reflection
from misstep.types.settings import Format
from misstep.types.task import Cannot, Task
from misstep.types.tools import ANSWER, CANNOT, ENDINGS, Tool

VERSION = 2
PLANNER, CRITIC = "planner", "critic"
ROLES = (PLANNER, CRITIC)
"""These roles can have an adapter."""
SOLVER, ROUTER, FINAL_CRITIC, PERSON = "solver", "router", "final_critic", "person"
LARGE = {PLANNER: "large_planner", CRITIC: "large_critic"}
"""This names who takes over each role after an escalation."""
SERVED = "served"
"""This is the `Origin.place` of an episode that a server recorded."""
Prompt = list[dict[str, Any]]
"""A prompt is chat messages in OpenAI's shape. In the native format, the first also holds the `tools`."""


def is_native(prompt: Prompt) -> bool:
    return bool(prompt) and "tools" in prompt[0]


class Fault(StrEnum):
    """misstep injects these faults on purpose."""

    TIMEOUT = "timeout"
    RATE_LIMIT = "rate_limit"
    TRANSIENT = "transient"
    LASTING = "lasting"
    EMPTY = "empty"
    STALE = "stale"


class Outcome(StrEnum):
    """An outcome says what a step was worth, as the grader sees it."""

    PROGRESS = "progress"
    NEUTRAL = "neutral"
    REPEATED = "repeated"
    INVALID = "invalid"
    FAILED = "failed"
    HARMFUL = "harmful"
    FAULTED = "faulted"

    @classmethod
    def of_failure(cls, status: Status) -> "Outcome":
        own = {Status.INVALID: cls.INVALID, Status.ERROR: cls.FAILED, Status.HELD: cls.FAILED}
        return own.get(status, cls.FAULTED)

    @property
    def is_wrong(self) -> bool:
        return self in (Outcome.INVALID, Outcome.FAILED, Outcome.HARMFUL)


class Stop(StrEnum):
    FINISHED = "finished"
    ENDED = "ended"  # By the environment.
    ASKED = "asked"  # The agent put a question to the user.
    GAVE_UP = "gave_up"
    ESCALATED = "escalated"
    OUT_OF_ATTEMPTS = "out_of_attempts"
    OUT_OF_BUDGET = "out_of_budget"
    LOOPING = "looping"
    OUT_OF_CONTEXT = "out_of_context"
    PAUSED = "paused"
    BROKEN = "broken"


HANDED_BACK = (Stop.ENDED, Stop.ASKED)
"""After these, no critic or larger model can add to the episode."""


class Score(NamedTuple):
    """A reward function returns a score with its explanation."""

    score: float
    explanation: str = ""


class Observation(BaseModel):
    status: Status = Status.OK
    result: Any = None
    error: str = ""
    fault: Fault | None = None
    """The fault is recorded for the grader, and no prompt shows it."""
    done: bool = Field(default=False, exclude_if=not_)
    """The environment ended the episode with this call."""

    @staticmethod
    def timed_out(repeatable: bool) -> "Observation":
        if repeatable:
            return Observation(status=Status.TIMEOUT, error="timed out")
        return Observation(status=Status.UNKNOWN, error="timed out; whether it took effect is unknown")

    def as_seen_by(self, tool: Tool) -> "Observation":
        """Settle what is in doubt by the tool's marks, so that no side effect happens twice on a guess."""
        if self.status is Status.TIMEOUT and not tool.repeatable:
            return Observation(
                status=Status.UNKNOWN, error=f"{self.error}; whether it took effect is unknown"
            )
        if self.status is not Status.UNKNOWN:
            return self
        # A read that finds a failed payment has worked.
        is_found = tool.read_only and self.result is not None
        return (
            Observation(result=self.result) if is_found else Observation(status=self.status, error=self.error)
        )

    @property
    def ok(self) -> bool:
        return self.status.ok


class Step(Observation):
    number: int
    attempt: int
    turn: int | None = None
    """This is the turn that wrote the step, where that is not its attempt's first."""
    line: int = 0
    tries: int = 1
    call: str
    """This is the call as the planner wrote it, with references."""
    tool: str
    arguments: dict[str, Any] = {}
    uses: list[int] = []
    read_only: bool = False
    routine: bool = False
    outcome: Outcome | None = None
    explanation: str = ""
    credit: float | None = None
    """This is the step's advantage, if its rollout was sampled in a group."""
    state: str = ""
    """This hashes where the step was taken from: the environment's state and the results seen so far."""

    @property
    def may_have_written(self) -> bool:
        return self.status in (Status.OK, Status.UNKNOWN) and not self.read_only and self.tool not in ENDINGS

    @property
    def action(self) -> str:
        """Return a hash that is equal for two steps that do the same thing, however they were written."""
        if self.status is Status.INVALID:
            return digest(self.call)
        return digest(self.tool, {} if self.tool == CANNOT else self.arguments)

    @property
    def key(self) -> str:
        """Return a hash that finds this step again in a replay of its episode."""
        return digest(self.number, self.action)


class Earlier(BaseModel):
    """This holds an earlier user turn, and the calls that answered it."""

    goal: str
    steps: list[Step]
    reply: str = ""


class Turn(BaseModel):
    """A turn is one call of a model."""

    role: str
    prompt: Prompt = []
    text: str
    message: Message | None = None
    """In the native format, it holds the words and calls that the text parses to."""
    ids: list[int] = []
    logprobs: list[float] = []
    ends: list[int] = []
    """Each token ends at this position in `text`."""
    prompt_tokens: int = 0
    cut: bool = False
    """The reply stopped at the token limit."""
    ended: bool = True
    """The model chose to stop: its last token is end-of-text."""
    stepwise: bool = False
    """The turn was written after reading every step before it."""
    continues: bool = False
    """The turn goes on with the attempt that an earlier turn began."""
    about: str = Field(default="", exclude_if=not_)
    """The turn reviews the step with this key, before it runs."""
    weighing: Weighing | None = Field(default=None, exclude_if=not_)
    """The critic's review has one where both roles' probabilities are known."""
    model: str = ""
    """This names the endpoint's model, if one wrote the turn. It then has no `ids`, only `remote_tokens`."""
    is_replayed: bool = Field(default=False, exclude_if=not_)
    """The turn was taken from that model's log."""
    remote_tokens: int = 0
    price: float = 0.0

    @field_serializer("prompt")
    def _unless_native(self, prompt: Prompt) -> Prompt:
        """Store no native prompt, which would repeat the episode's messages and tools at every turn."""
        return [] if is_native(prompt) else prompt

    @property
    def completion_tokens(self) -> int:
        return len(self.ids) or self.remote_tokens

    @property
    def deciding_logprob(self) -> float:
        """Return the log-probability of the turn's calls, or of its choice to speak, whatever the wording."""
        return sum(self.logprobs[:1] if self.message and not self.message.calls else self.logprobs)


class Attempt(BaseModel):
    """An attempt is one plan, run once. The grader later fills in everything from `success` on."""

    index: int
    turn: int | None = None
    """This is the index of the planner's turn, or None when the last plan was retried."""
    critic_turn: int | None = None
    milestone: str = ""
    """This is the part of the goal that the attempt was for, if the goal was split and parts remain."""
    success: bool | None = None
    score: float | None = None
    milestones: dict[str, bool] = {}
    state: str = ""
    """This hashes where the decision to stop was taken from, as a step's `state` does."""
    truth: Reflection | None = None
    """This is what a critic that knew the grade would say. `step` and `cause` are None where unknown."""
    rewards: dict[str, dict[str, Score]] = {}
    """Rewards are keyed by role, then by name."""


class Comparison(BaseModel):
    """A comparison sets the pair's move beside the one that another model made, on one request."""

    agrees: bool
    confidence: float
    """This is the pair's probability for its move."""
    proposed: str
    usage: tuple[int, int] | None = None
    """These are the tokens that the other model read and wrote."""


class Origin(BaseModel):
    """An origin describes the other agent's log that an episode was imported from."""

    place: str
    tools: list[Tool] = []
    reply: str = ""
    """This is what the logged agent told the user in the end."""
    is_labelled: bool = False
    """The log said whether the conversation succeeded."""
    is_partial: bool = Field(default=False, exclude_if=not_)
    """Some of the conversation was not understood, and is left out."""
    is_estimated: bool = False
    """Some of the episode's token counts were reckoned from the text's length."""
    comparisons: list[Comparison] = Field(default=[], exclude_if=not_)
    """Shadow mode makes one for each request."""
    review: Reflection | None = Field(default=None, exclude_if=not_)
    """This is what the critic made of the turn, in shadow mode."""


class Episode(BaseModel):
    version: int = VERSION
    id: str = ""
    task: Task
    strategy: str = "reflect"
    origin: Origin | None = None
    faults: str = ""
    """This key decided where the config's faults struck."""
    format: Format = Format.PLAN
    messages: list[Message] = []
    """This is the whole conversation, from the system prompt on."""
    opening: int = 0
    """This is the index of the goal in `messages`."""
    turns: list[Turn] = []
    checklist: Turn | None = None
    """This is what the critic read off the goal before it saw any log."""
    asides: list[Turn] = []
    """These model calls belong to no attempt, such as the router's."""
    lessons: list[str] | None = None
    """This is the advice that a strategy with a memory recalled from other episodes."""
    route: str = ""
    change_confidence: float | None = Field(default=None, exclude_if=lambda value: value is None)
    """The small model had this confidence when it first came to a call with side effects."""
    steps: list[Step] = []
    attempts: list[Attempt] = []
    reflections: list[Reflection] = []
    """There is one reflection for each attempt that the critic reviewed, in order."""
    cost: Cost = Field(default_factory=Cost)
    stop: Stop = Stop.PAUSED
    reason: str = ""
    best: int | None = None
    """At a limit, this is the attempt whose answer is returned."""
    success: bool | None = None
    score: float | None = None
    changed: bool | None = None
    """The episode left the state changed. It is None where nobody looked, as in a log."""
    judged: bool = False
    """The judge graded the episode, for want of a checker."""
    excluded: str = ""
    """This says why the episode is left out of training. Without a grade, no measure counts it either."""
    grading_error: str = Field(default="", exclude_if=not_)
    """The checker raised this on what the agent had left, which is a failure."""

    _stored_earlier: list[Earlier] | None = None
    """Version 1 stored `earlier` itself, with notes on each step that messages do not hold."""

    @property
    def system(self) -> str:
        return self.messages[0].text if self.messages and self.messages[0].role == SYSTEM else ""

    @property
    def context(self) -> list[Message]:
        """Return the messages between the system prompt and the goal."""
        return self.messages[bool(self.system) : self.opening]

    @property
    def earlier(self) -> list[Earlier]:
        """Return the user turns before the goal, each with the calls and the reply that answered it."""
        if self._stored_earlier is not None:
            return self._stored_earlier
        turns: list[Earlier] = []
        calls: Iterator[ToolCall] = iter(())
        for message in self.context:
            if message.role == USER:
                turns.append(Earlier(goal=message.text, steps=[]))
            elif not turns:
                continue
            elif message.role == TOOL:
                turns[-1].steps.append(_step(len(turns[-1].steps) + 1, next(calls), message))
            elif message.name in ENDINGS:
                ending = ToolCall("", message.name, message.result)
                turns[-1].steps.append(_step(len(turns[-1].steps) + 1, ending, Message(TOOL)))
            elif message.role == ASSISTANT:
                calls, turns[-1].reply = iter(message.calls), "" if message.calls else message.text
        return turns

    def begin(self, system: str, context: Sequence[Message]) -> None:
        """Open the conversation, as far as the goal."""
        self.messages = [*[Message(SYSTEM, system)] * bool(system), *context, Message(USER, self.task.goal)]
        self.opening = len(self.messages) - 1

    def steps_of(self, attempt: Attempt) -> list[Step]:
        return [step for step in self.steps if step.attempt == attempt.index]

    def has_erred(self, attempt: Attempt) -> bool:
        return not all(step.ok for step in self.steps_of(attempt))

    def reflection_on(self, attempt: Attempt) -> Reflection | None:
        earlier = sum(before.critic_turn is not None for before in self.attempts[: attempt.index])
        return self.reflections[earlier] if attempt.critic_turn is not None else None

    def turns_of(self, attempt: Attempt) -> dict[int, Turn]:
        """Return the turns that wrote the attempt's steps, by their index in `turns`. A retry has none."""
        if attempt.turn is None:
            return {}
        more = takewhile(lambda turn: turn.continues, self.turns[attempt.turn + 1 :])
        return dict(enumerate([self.turns[attempt.turn], *more], attempt.turn))

    @property
    def first_turns(self) -> list[Turn]:
        """Return the turns that wrote the first attempt."""
        return [*self.turns_of(self.attempts[0]).values()] if self.attempts else self.turns[:1]

    @property
    def answer(self) -> Any:
        """Return what the agent told the user: a value, a `Cannot`, or None."""
        if self.stop is Stop.GAVE_UP:
            return Cannot(self.reason)
        if not self.attempts:
            return None
        return answer_in(self.steps_of(self.attempts[-1 if self.best is None else self.best]))

    @property
    def reply(self) -> str:
        """Return the words with which the conversation ends, if it ends in the assistant's."""
        last = self.messages[-1] if self.messages else None
        return last.text if last and last.role == ASSISTANT and not last.calls else ""

    @property
    def is_untouched(self) -> bool:
        return not any(step.may_have_written for step in self.steps)

    @property
    def is_measured(self) -> bool:
        return not self.excluded or self.success is not None

    @property
    def has_ended(self) -> bool:
        return self.stop not in (Stop.PAUSED, Stop.BROKEN)

    @property
    def status(self) -> str:
        """Return the status that the user is told. It is the agent's own claim, and no grade."""
        if not self.has_ended:
            return str(self.stop)
        if self.stop is Stop.ASKED:
            return "needs input"
        if self.stop not in (Stop.FINISHED, Stop.ENDED, Stop.GAVE_UP):
            return "partially completed"
        return "cannot complete" if isinstance(self.answer, Cannot) else "completed"


def answer_in(steps: list[Step]) -> Any:
    """Return the answer with which one attempt's steps end, if any."""
    if steps and steps[-1].ok:
        if steps[-1].tool == CANNOT:
            return Cannot(steps[-1].arguments.get("reason", ""))
        if steps[-1].tool == ANSWER:
            return steps[-1].arguments["value"]
    return None


def messages_of(steps: Iterable[Step]) -> list[Message]:
    """Tell the steps as a conversation, with one call to a message."""
    messages = []
    for step in steps:
        if step.ok and step.tool in ENDINGS:
            messages.append(ending_message(step, words_for(answer_in([step]))))
        else:
            messages += [Message(ASSISTANT, calls=[call_in(step)]), result_message(step)]
    return messages


def call_in(step: Step) -> ToolCall:
    is_unread = step.status is Status.INVALID and not step.arguments
    return ToolCall(str(step.number), step.tool, step.call if is_unread else step.arguments)


def result_message(step: Step) -> Message:
    return Message(TOOL, step.error, [], str(step.number), step.tool, step.status, step.result)


def ending_message(step: Step, words: str) -> Message:
    return Message(ASSISTANT, words, call_id=str(step.number), name=step.tool, result=step.arguments)


def _step(number: int, call: ToolCall, result: Message) -> Step:
    arguments = call.arguments if isinstance(call.arguments, dict) else {}
    return Step(
        number=number,
        attempt=0,
        call=call.arguments if isinstance(call.arguments, str) else str(Call(0, call.name, kwargs=arguments)),
        tool=call.name,
        arguments=arguments,
        status=result.status or Status.OK,
        result=result.result,
        error=result.text,
    )
