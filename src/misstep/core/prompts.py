"""What each role reads. Adapters are trained on this text, so a change to it needs a new `VERSION`.

Prompts use only system and user messages: chat templates may drop `tools=` and tool messages silently.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from misstep.core import sources
from misstep.core.episode import Earlier, Messages, Status, Step
from misstep.core.matches import lined_up
from misstep.core.plan import Call
from misstep.core.reflection import Reflection
from misstep.core.tools import Detail, Tool
from misstep.core.values import as_json, one_line, shorten

VERSION = 1
INSTRUCTIONS = (
    "Reply with numbered calls. $1.id uses a result. You may end with answer(value) or cannot(reason)."
)
PERSONA = "Check the log against the goal. Give evidence, verdict, step, cause, next and advice."
COMPACT_CHARS = 40


class AgentSettings(BaseModel):
    """Budgets and prompt settings. A bundle keeps them, so that it runs as it was trained."""

    model_config = ConfigDict(extra="forbid")

    max_attempts: PositiveInt = 3
    max_plan_steps: PositiveInt = 12
    max_plan_tokens: PositiveInt = 256
    max_reflection_tokens: PositiveInt = 160
    max_result_chars: PositiveInt = 400
    tool_timeout: PositiveFloat = 30.0
    tool_detail: Detail = "summaries"
    checklist_first: bool = True
    trace_values: bool = False
    critic_persona: str = PERSONA
    critic_criteria: list[str] = []


def planner_prompts(
    settings: AgentSettings,
    tools: Iterable[Tool],
    goal: str,
    log: Sequence[Step] = (),
    reflection: Reflection | None = None,
) -> Iterator[Messages]:
    """The prompt in full, then ever more compact forms of it. The tools and the goal are never cut."""
    # What all tasks have in common comes first, where the prefix tree computes it once.
    system = "\n".join([INSTRUCTIONS, "Tools:", *(tool.signature(settings.tool_detail) for tool in tools)])
    if reflection is None and not log:
        yield _messages(system, [goal])
        return
    notes = sources.mismatches(goal, log) if settings.trace_values else []
    for lines in _logs(log, settings.max_result_chars):
        yield _messages(system, [goal, *lines, *notes, *([_advice(reflection)] if reflection else [])])


def checklist_prompts(settings: AgentSettings, goal: str) -> Iterator[Messages]:
    """The goal alone. A small critic that sees the log copies its checklist from it, mistakes and all."""
    yield _messages(_persona(settings), [goal])


def critic_prompts(
    settings: AgentSettings, goal: str, log: Sequence[Step], checklist: str = ""
) -> Iterator[Messages]:
    needs = lined_up(checklist, log)
    if settings.trace_values:
        needs = sources.mismatches(goal, log) + (needs or sources.drafts(goal, log))
    for lines in _logs(log, settings.max_result_chars):
        yield _messages(_persona(settings), [goal, *lines, *needs])


def in_conversation(
    settings: AgentSettings, goal: str, earlier: Sequence[Earlier], forms: Callable[[str], Iterator[Messages]]
) -> Iterator[Messages]:
    """The forms of a prompt with earlier user turns before its goal. Those are the first thing to be cut."""
    full, short = settings.max_result_chars, min(settings.max_result_chars, COMPACT_CHARS)
    for start, limit in [(0, full), *((start, short) for start in range(len(earlier)))] if earlier else ():
        lines = [line for turn in earlier[start:] for line in _past(turn, limit)]
        yield next(forms("\n".join([*lines, f"now: {goal}"])))
    yield from forms(goal)


def log_line(step: Step, limit: int) -> str:
    """A step on one line, so that tool output can never pass for another step or for a verdict."""
    return f"{step.number}. {step.call} -> {_seen(step, limit)}"


def _past(turn: Earlier, limit: int) -> list[str]:
    """Without numbers or references, since a plan cannot refer to an earlier turn's results."""
    calls = (f"{Call(0, step.tool, kwargs=step.arguments)} -> {_seen(step, limit)}" for step in turn.steps)
    return [f"earlier: {one_line(turn.goal)}", *calls]


def _seen(step: Step, limit: int) -> str:
    if not step.ok:
        seen = f"error: {shorten(one_line(step.error), limit)}"
    else:
        seen = "ok" if step.result in (None, "ok") else shorten(as_json(step.result), limit)
    note = " (done before, not run again)" if step.status is Status.REUSED else ""
    return seen + note


def _advice(reflection: Reflection) -> str:
    where = f" at {reflection.step}" if reflection.step else ""
    return f"{reflection.cause or 'failed'}{where}: {reflection.advice}".strip()


def _logs(log: Sequence[Step], limit: int) -> Iterator[list[str]]:
    if not log:
        yield ["(no steps)"]
        return
    yield [log_line(step, limit) for step in log]
    short = min(limit, COMPACT_CHARS)
    yield [log_line(step, limit if step.attempt == log[-1].attempt else short) for step in log]
    lines = [log_line(step, short) for step in log]
    yield lines
    for dropped in range(1, len(lines) + 1):
        yield [f"({dropped} earlier steps left out)", *lines[dropped:]]


def _persona(settings: AgentSettings) -> str:
    return "\n".join([settings.critic_persona, *(f"- {line}" for line in settings.critic_criteria)])


def _messages(system: str, lines: list[str]) -> Messages:
    return [{"role": "system", "content": system}, {"role": "user", "content": "\n".join(lines)}]
