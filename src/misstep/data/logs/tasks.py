"""Imported episodes as tasks with solutions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

from misstep.core import limits
from misstep.core.errors import UserError
from misstep.core.keys import digest
from misstep.core.values import one_line
from misstep.data.episode_files import read_episodes
from misstep.data.logs.episodes import may_be_solved
from misstep.types.episode import Episode, Outcome, Step
from misstep.types.messages import USER, Status
from misstep.types.plan import Call, Plan, parse_plan, render_plan, renumber
from misstep.types.settings import Format
from misstep.types.task import PastTurn, Task
from misstep.types.tools import ANSWER, ENDINGS

MAX_TASKS = 10_000


def logged_tasks(file: str, max_steps: int, warnings: list[str], form: Format = Format.PLAN) -> list[Task]:
    """Make a task of each goal that was met. Only the native format can learn from a turn with no call."""
    tasks: dict[str, Task] = {}
    left: Counter[str] = Counter()
    for episode in read_imported(file):
        if _is_late(episode):
            left[f"that come after {limits.TURNS} earlier turns"] += 1
            continue
        plan, key = what_worked(episode), logged_key(episode)
        if not (may_be_solved(episode) and (plan or (form is Format.NATIVE and episode.reply))):
            left["that failed or made no call"] += 1
        elif any(call.problem for call in plan) or len(plan) > max_steps:
            left["with more steps than `agent.max_plan_steps`, or one that a plan cannot hold"] += 1
        elif key in tasks:
            left["whose goal came before"] += 1
        elif len(tasks) == MAX_TASKS:
            warnings.append(f"{file}: only its first {MAX_TASKS:,} goals are used.")
            break
        else:
            tasks[key] = _task(episode, plan, form)
    warnings += [f"{file}: left out {count} episodes {why}." for why, count in left.items()]
    if not tasks:
        raise UserError(f"{file}: no episode met its goal with tool calls, so there is nothing to learn.")
    return list(tasks.values())


def _is_late(episode: Episode) -> bool:
    turns = (place for place, message in enumerate(episode.messages) if message.role == USER)
    return next(islice(turns, limits.TURNS, None), len(episode.messages)) <= episode.opening


def conversation_key(task: Task) -> str:
    """Hash what the user says in a task, so that it equals the `logged_key` of a log with the same words."""
    earlier = [*(m.text for m in task.messages if m.role == USER), *(turn.goal for turn in task.history)]
    return digest(*map(one_line, [*earlier, task.goal]))


def logged_key(episode: Episode) -> str:
    return digest(*(one_line(m.text) for m in episode.messages[: episode.opening + 1] if m.role == USER))


def what_worked(episode: Episode) -> Plan:
    """Return the calls that succeeded. A repeat stays if a call in between may have undone it."""
    kept: list[Step] = []
    same_as: dict[int, int] = {}
    for step in episode.steps:
        # A native reply is taught as words, and is no answer to match.
        is_reply = episode.format is Format.NATIVE and step.tool == ANSWER
        if is_reply or step.outcome not in (Outcome.PROGRESS, Outcome.REPEATED):
            continue
        if kept and (kept[-1].action, kept[-1].result) == (step.action, step.result):
            same_as[step.number] = kept[-1].number
        else:
            kept.append(step)
    calls = [parse_plan(step.call, step.number)[0] for step in kept]
    return renumber(
        (c.with_references(lambda r: replace(r, step=same_as.get(r.step, r.step))) for c in calls), 1
    )


def first_mistake(episode: Episode) -> str:
    """Return the plan that ended in the episode's first error, if it was later put right."""
    steps = episode.steps_of(episode.attempts[0]) if may_be_solved(episode) and episode.attempts else []
    is_mistake = any(step.status is Status.ERROR for step in steps)
    return "\n".join(f"{step.number}. {step.call}" for step in steps) if is_mistake else ""


def read_imported(file: str) -> Iterator[Episode]:
    for episode in read_episodes(file):
        if not episode.origin:
            raise UserError(f"{file}: with `env: logs`, tasks must be a file that `misstep import` wrote.")
        yield episode


def _task(episode: Episode, plan: Plan, form: Format) -> Task:
    assert episode.origin
    earlier, context = episode.earlier, episode.context if form is Format.NATIVE else []
    starts = [place for place, message in enumerate(context) if message.role == USER]
    replies = [context[start + 1 : end] for start, end in zip(starts, [*starts[1:], None], strict=False)]
    steps = [*(step for turn in earlier for step in turn.steps), *episode.steps]
    called = [step.tool for step in episode.steps if step.ok and step.tool not in ENDINGS]
    offered = [tool.name for tool in episode.origin.tools]
    return Task(
        id=episode.id,
        goal=episode.task.goal,
        setup={"calls": [_record(step) for step in steps if step.ok or step.status is Status.ERROR]},
        solution=[str(call) for call in plan],
        tools=list(dict.fromkeys([*offered, *called])) if offered else None,
        history=[
            PastTurn(
                goal=turn.goal,
                plans=[render_plan([_as_made(s)]) for s in turn.steps if s.ok],
                messages=messages or [],
            )
            for turn, messages in zip_longest(earlier, replies)
        ],
        system="" if form is Format.PLAN_V1 else episode.system,
        reply=episode.reply if episode.format is Format.NATIVE else episode.origin.reply,
        place=episode.origin.place,
    )


def _as_made(step: Step) -> Call:
    return Call(1, step.tool, kwargs=step.arguments)


def _record(step: Step) -> dict[str, Any]:
    seen = {"result": step.result} if step.ok else {"error": step.error}
    return {"tool": step.tool, "arguments": step.arguments, **seen}
