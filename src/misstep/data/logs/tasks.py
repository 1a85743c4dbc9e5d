"""Imported episodes as tasks with solutions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

from misstep.core import limits
from misstep.core.errors import UserError
from misstep.core.keys import digest
from misstep.core.values import one_line
from misstep.data.logs.episodes import may_be_solved
from misstep.data.logs.importing import stored_episodes
from misstep.types.episode import LARGE, SERVED, Episode, Outcome, Step, Stop
from misstep.types.messages import USER, Status
from misstep.types.plan import Call, Plan, parse_plan, render_plan, renumber
from misstep.types.settings import Format
from misstep.types.task import PastTurn, Task
from misstep.types.tools import ANSWER, ENDINGS

MAX_TASKS = 10_000
LATE = f"that come after {limits.TURNS} earlier turns"
NOTHING_NEW = "the pair finished every one of these by itself, so there is nothing to learn."


def logged_tasks(
    files: Sequence[str], max_steps: int, warnings: list[str], form: Format = Format.PLAN
) -> list[Task]:
    """Make a task of each goal that was met, with its recorded calls in place of tools.

    Only the native format can learn from a turn with no call.
    """
    tasks: dict[str, Task] = {}
    left: Counter[str] = Counter()
    names = ", ".join(files)
    for episode in read_logs(files, "tasks", warnings):
        if _is_late(episode):
            left[LATE] += 1
            continue
        plan, key = what_worked(episode), logged_key(episode, has_setup=False)
        if not _is_good(episode, plan, form):
            left["that failed or made no call"] += 1
        elif any(call.problem for call in plan) or len(plan) > max_steps:
            left["with more steps than `agent.max_plan_steps`, or one that a plan cannot hold"] += 1
        elif key in tasks:
            left["whose goal came before"] += 1
        elif len(tasks) == MAX_TASKS:
            warnings.append(f"{names}: only the first {MAX_TASKS:,} goals are used.")
            break
        else:
            tasks[key] = _task(episode, plan, form, _recorded_calls(episode))
    warnings += [f"{names}: left out {count} episodes {why}." for why, count in left.items()]
    if not tasks:
        raise UserError(f"{names}: no episode met its goal with tool calls, so there is nothing to learn.")
    return list(tasks.values())


def conversation_tasks(sources: Sequence[str], warnings: list[str], form: Format) -> list[Task]:
    """Make a task of each goal in the logs, for real tools. Its first good log is its solution."""
    tasks: dict[str, Task] = {}
    left: Counter[str] = Counter()
    for episode in read_logs(sources, "logs", warnings):
        key = logged_key(episode)
        if _is_late(episode):
            left[LATE] += 1
        elif key not in tasks and len(tasks) == MAX_TASKS:
            left[f"beyond the first {MAX_TASKS:,} goals"] += 1
        elif key not in tasks or not tasks[key].solution:
            plan = what_worked(episode)
            logged = _task(episode, plan, form, episode.task.setup)
            task = tasks.setdefault(key, logged.model_copy(update={"solution": None, "reply": ""}))
            task.is_logged = True
            if _is_good(episode, plan, form) and not any(call.problem for call in plan):
                task.solution, task.reply = logged.solution, logged.reply
    warnings += [f"`logs`: left out {count} episodes {why}." for why, count in left.items()]
    if not tasks:
        raise UserError(f"{', '.join(sources)}: {NOTHING_NEW}")
    return list(tasks.values())


def _is_good(episode: Episode, plan: Plan, form: Format) -> bool:
    return may_be_solved(episode) and bool(plan or (form is Format.NATIVE and episode.reply))


def _is_late(episode: Episode) -> bool:
    turns = (place for place, message in enumerate(episode.messages) if message.role == USER)
    return next(islice(turns, limits.TURNS, None), len(episode.messages)) <= episode.opening


def keys_of(task: Task) -> list[str]:
    """Return the `logged_key` of a log with the task's words and `setup`, and of one with only its words."""
    return [*dict.fromkeys(_key(_words_in(task), setup) for setup in (task.setup, {}))]


def opening_keys(task: Task) -> list[str]:
    """Return the `keys_of` the first turn of the task's conversation."""
    return [*dict.fromkeys(_key(_words_in(task)[:1], setup) for setup in (task.setup, {}))]


def logged_key(episode: Episode, has_setup: bool = True) -> str:
    words = [m.text for m in episode.messages[: episode.opening + 1] if m.role == USER]
    return _key(words, episode.task.setup if has_setup else {})


def _words_in(task: Task) -> list[str]:
    return [*(m.text for m in task.messages if m.role == USER), *(t.goal for t in task.history), task.goal]


def _key(words: Sequence[str], setup: dict[str, Any]) -> str:
    return digest([*map(one_line, words)], setup)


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
    """Return a log's first attempt as a plan, if the log failed or that attempt ended in an error."""
    steps = episode.steps_of(episode.attempts[0]) if episode.origin and episode.attempts else []
    has_erred = may_be_solved(episode) and any(step.status is Status.ERROR for step in steps)
    return "\n".join(f"{s.number}. {s.call}" for s in steps) if has_erred or episode.success is False else ""


def read_logs(sources: Sequence[str], key: str, warnings: list[str] | None = None) -> Iterator[Episode]:
    """Yield the logs' episodes. `key` is the setting that names them."""
    for source in sources:
        for episode in stored_episodes(source, key, warnings):
            if not episode.origin:
                raise UserError(
                    f"{source}: `{key}` takes logs, and these are a run's episodes. Give those as "
                    "`warm_start.episodes`."
                )
            if key == "tasks" or not _is_own_success(episode):
                yield episode


def _is_own_success(episode: Episode) -> bool:
    """Return whether a served pair finished by itself. To imitate that would only deepen its habits."""
    is_served = episode.origin and episode.origin.place == SERVED
    is_own = not any(turn.role in LARGE.values() for turn in episode.turns)
    return bool(is_served) and is_own and episode.stop in (Stop.FINISHED, Stop.ASKED, Stop.ENDED)


def _task(episode: Episode, plan: Plan, form: Format, setup: dict[str, Any]) -> Task:
    assert episode.origin
    earlier, context = episode.earlier, episode.context if form is Format.NATIVE else []
    starts = [place for place, message in enumerate(context) if message.role == USER]
    replies = [context[start + 1 : end] for start, end in zip(starts, [*starts[1:], None], strict=False)]
    called = [step.tool for step in episode.steps if step.ok and step.tool not in ENDINGS]
    offered = [tool.name for tool in episode.origin.tools]
    return Task(
        id=episode.id,
        goal=episode.task.goal,
        setup=setup,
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


def _recorded_calls(episode: Episode) -> dict[str, Any]:
    steps = [*(step for turn in episode.earlier for step in turn.steps), *episode.steps]
    return {"calls": [_record(step) for step in steps if step.ok or step.status is Status.ERROR]}


def _record(step: Step) -> dict[str, Any]:
    seen = {"result": step.result} if step.ok else {"error": step.error}
    return {"tool": step.tool, "arguments": step.arguments, **seen}
