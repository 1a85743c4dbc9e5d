"""What each role reads. Adapters are trained on this text, so a change to it needs a new `VERSION`.

Prompts use only system and user messages: chat templates may drop `tools=` and tool messages silently.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from misstep.core.values import as_json, one_line, shorten
from misstep.render import sources
from misstep.render.matches import lined_up
from misstep.types.episode import Earlier, Prompt, Status, Step
from misstep.types.plan import Call
from misstep.types.reflection import Reflection
from misstep.types.settings import AgentSettings
from misstep.types.tools import Tool

VERSION = 1
INSTRUCTIONS = (
    "Reply with numbered calls. $1.id uses a result. You may end with answer(value) or cannot(reason)."
)
STEPWISE = (
    "Reply with a thought, then one call. $1.id uses a result. "
    "End with answer(value), cannot(reason) or no call."
)
SOLVING = "Reply with answer(value) from the results, or cannot(reason), or nothing if no answer is needed."
THOUGHT = "thought:"
COMPACT_CHARS = 40


def planner_prompts(
    settings: AgentSettings,
    tools: Iterable[Tool],
    goal: str,
    log: Sequence[Step] = (),
    reflection: Reflection | None = None,
    lessons: Sequence[str] = (),
    instructions: str = INSTRUCTIONS,
) -> Iterator[Prompt]:
    """The prompt in full, then ever more compact forms of it. The tools and the goal are never cut."""
    # What all tasks have in common comes first, where the prefix tree computes it once.
    system = "\n".join([instructions, "Tools:", *(tool.signature(settings.tool_detail) for tool in tools)])
    logs: Iterator[list[str]] = iter([[]])
    if reflection or log:
        notes = sources.mismatches(goal, log) if settings.trace_values else []
        notes += [advice_line(reflection)] if reflection else []
        logs = ([*lines, *notes] for lines in _logs(log, settings))
    for index, lines in enumerate(logs):
        if lessons and not index:  # They are the first thing to be cut.
            yield _messages(system, [*(f"lesson: {one_line(lesson)}" for lesson in lessons), goal, *lines])
        yield _messages(system, [goal, *lines])


def solver_prompts(settings: AgentSettings, goal: str, log: Sequence[Step]) -> Iterator[Prompt]:
    """The evidence, without the tools."""
    for lines in _logs(log, settings):
        yield _messages(SOLVING, [goal, *lines])


def router_prompts(goal: str, routes: Mapping[str, str]) -> Iterator[Prompt]:
    listed = (f"{name}: {one_line(about)}" for name, about in routes.items())
    yield _messages(
        "\n".join(["Reply with only the cheapest route that will solve the goal.", *listed]), [goal]
    )


def checklist_prompts(settings: AgentSettings, goal: str) -> Iterator[Prompt]:
    """The goal alone. A small critic that sees the log copies its checklist from it, mistakes and all."""
    yield _messages(_persona(settings), [goal])


def critic_prompts(
    settings: AgentSettings, goal: str, log: Sequence[Step], checklist: str = "", partial: bool = False
) -> Iterator[Prompt]:
    """`partial` says that the checklist holds only the milestones so far."""
    needs = lined_up(checklist, log)
    if settings.trace_values:
        needs = sources.mismatches(goal, log) + (needs or sources.drafts(goal, log))
    needs = [f"for now only: {one_line(checklist)}", *needs] if partial else needs
    for lines in _logs(log, settings):
        yield _messages(_persona(settings), [goal, *lines, *needs])


def in_conversation(
    settings: AgentSettings, goal: str, earlier: Sequence[Earlier], forms: Callable[[str], Iterator[Prompt]]
) -> Iterator[Prompt]:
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


def advice_line(reflection: Reflection) -> str:
    where = f" at {reflection.step}" if reflection.step else ""
    return f"{reflection.cause or 'failed'}{where}: {reflection.advice}".strip()


def _logs(log: Sequence[Step], settings: AgentSettings) -> Iterator[list[str]]:
    if not log:
        yield ["(no steps)"]
        return
    limit = settings.max_result_chars
    yield [log_line(step, limit) for step in log]
    short = min(limit, COMPACT_CHARS)
    last = [step for step in log if step.attempt == log[-1].attempt]
    older, whole = log[: -len(last)], [log_line(step, limit) for step in last]
    lines = [log_line(step, short) for step in log]
    yield [*lines[: len(older)], *whole]
    if older and settings.max_prompt_tokens:
        summaries = [_summary(list(own)) for _, own in groupby(older, lambda step: step.attempt)]
        yield [*summaries, *whole]
        yield [*summaries, *lines[len(older) :]]
    yield lines
    for dropped in range(1, len(lines) + 1):
        yield [f"({dropped} earlier steps left out)", *lines[dropped:]]


def _summary(attempt: Sequence[Step]) -> str:
    """An attempt on one line, with each step's number so that its result can still be used."""
    failed = next((step for step in attempt if not step.ok), None)
    done = ", ".join(f"{step.number}. {step.tool}" for step in attempt if step.ok) or "nothing"
    ending = f"; {failed.number}. {failed.tool} -> {_seen(failed, COMPACT_CHARS)}" if failed else ""
    return f"(earlier: {done}{ending})"


def _persona(settings: AgentSettings) -> str:
    return "\n".join([settings.critic_persona, *(f"- {line}" for line in settings.critic_criteria)])


def _messages(system: str, lines: list[str]) -> Prompt:
    return [{"role": "system", "content": system}, {"role": "user", "content": "\n".join(lines)}]
