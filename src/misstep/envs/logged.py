"""Imported episodes as tasks, and their recorded calls as tools. Nothing is executed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from misstep.core.episode import Episode, Outcome, Status, Step, read_episodes
from misstep.core.errors import UserError
from misstep.core.keys import digest
from misstep.core.plan import Call, Plan, parse_plan, render_plan, renumber
from misstep.core.task import PastTurn, Task
from misstep.core.tools import ENDINGS, TYPES, Tool
from misstep.core.values import one_line

MAX_TASKS = 10_000


class Logged:
    """A call that the log holds gets its recorded result or error. Any other seems to work, as most wrong
    calls really do: an error for it would give the grade away to the critic."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools

    def reset(self, calls: list[dict[str, Any]]) -> None:
        self._calls = [(digest(call["tool"], call["arguments"]), call) for call in calls]
        self._made: Counter[str] = Counter()
        self.begin_turn()

    def begin_turn(self) -> None:
        self.made: dict[str, bool] = {}

    def list_tools(self) -> Sequence[Tool]:
        return self._tools

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        action = digest(name, arguments)
        own = [(place, call) for place, (key, call) in enumerate(self._calls) if key == action]
        worked = [(place, call) for place, call in own if "error" not in call]
        if own and "error" in own[0][1] and not (worked and self._is_fixed(own[0][0], worked[0][0])):
            raise ValueError(own[0][1]["error"])
        alike = [call for _, call in self._calls if call["tool"] == name and "error" not in call]
        results = [call["result"] for call in [call for _, call in worked] or alike[:1]] or [None]
        self._made[action] += 1
        self.made[action] = True
        return results[min(self._made[action], len(results)) - 1]

    def _is_fixed(self, failed: int, worked: int) -> bool:
        """Whether all that the log did between a call's failure and its success has been done."""
        return all(self._made[key] for key, call in self._calls[failed:worked] if "error" not in call)


def logged_tasks(file: str, max_steps: int, warnings: list[str]) -> list[Task]:
    """One for each goal that was met."""
    tasks: dict[str, Task] = {}
    left: Counter[str] = Counter()
    for episode in _imported(file):
        plan, key = what_worked(episode), conversation_key(episode.task)
        if not (episode.success and plan):
            left["that failed or made no call"] += 1
        elif any(call.problem for call in plan) or len(plan) > max_steps:
            left["with more steps than `agent.max_plan_steps`, or one that a plan cannot hold"] += 1
        elif key in tasks:
            left["whose goal came before"] += 1
        elif len(tasks) == MAX_TASKS:
            warnings.append(f"{file}: only its first {MAX_TASKS:,} goals are used.")
            break
        else:
            tasks[key] = _task(episode, plan)
    warnings += [f"{file}: left out {count} episodes {why}." for why, count in left.items()]
    if not tasks:
        raise UserError(f"{file}: no episode met its goal with tool calls, so there is nothing to learn.")
    return list(tasks.values())


def catalogue(files: Iterable[str]) -> list[Tool]:
    """The tools as the logs last described them, or else as their calls show them."""
    described: dict[str, Tool] = {}
    seen: dict[str, list[dict[str, Any]]] = {}
    for episode in (episode for file in files for episode in _imported(file)):
        described |= {tool.name: tool for tool in episode.origin.tools} if episode.origin else {}
        for step in (step for step in episode.steps if step.ok and step.tool not in ENDINGS):
            kinds = {name: type(value) for name, value in step.arguments.items()}
            if kinds not in seen.setdefault(step.tool, []):
                seen[step.tool].append(kinds)
    tools = described | {name: _widened(described.get(name), name, calls) for name, calls in seen.items()}
    return list(tools.values())


def conversation_key(task: Task) -> str:
    """Equal for a task and for an episode that was logged on the same words."""
    return digest(*(one_line(turn.goal) for turn in task.history), one_line(task.goal))


def what_worked(episode: Episode) -> Plan:
    first: dict[str, int] = {}
    repeats = {
        s.number: first.setdefault(digest(s.action, s.result), s.number) for s in episode.steps if s.ok
    }
    useful = (step for step in episode.steps if step.outcome is Outcome.PROGRESS)
    calls = [parse_plan(step.call, step.number)[0] for step in useful]
    return renumber(
        (c.with_references(lambda r: replace(r, step=repeats.get(r.step, r.step))) for c in calls), 1
    )


def first_mistake(episode: Episode) -> str:
    """The plan that ended in the episode's first error, if it was later put right."""
    steps = episode.steps_of(episode.attempts[0]) if episode.success and episode.attempts else []
    is_mistake = any(step.status is Status.ERROR for step in steps)
    return "\n".join(f"{step.number}. {step.call}" for step in steps) if is_mistake else ""


def _imported(file: str) -> Iterator[Episode]:
    for episode in read_episodes(file):
        if not episode.origin:
            raise UserError(f"{file}: with `env: logs`, tasks must be a file that `misstep import` wrote.")
        yield episode


def _task(episode: Episode, plan: Plan) -> Task:
    assert episode.origin
    steps = [*(step for turn in episode.earlier for step in turn.steps), *episode.steps]
    called = [step.tool for step in episode.steps if step.ok and step.tool not in ENDINGS]
    offered = [tool.name for tool in episode.origin.tools]
    return Task(
        id=episode.id,
        goal=episode.task.goal,
        setup={"calls": [_record(step) for step in steps if step.ok or step.status is Status.ERROR]},
        solution=[str(call) for call in plan],
        tools=list(dict.fromkeys([*offered, *called])) if offered else None,
        history=[
            PastTurn(goal=turn.goal, plans=[render_plan([_as_made(s)]) for s in turn.steps if s.ok])
            for turn in episode.earlier
        ],
        place=episode.origin.place,
    )


def _as_made(step: Step) -> Call:
    return Call(1, step.tool, kwargs=step.arguments)


def _record(step: Step) -> dict[str, Any]:
    seen = {"result": step.result} if step.ok else {"error": step.error}
    return {"tool": step.tool, "arguments": step.arguments, **seen}


def _widened(tool: Tool | None, name: str, calls: list[dict[str, type]]) -> Tool:
    """Every call that worked must fit the schema, though that may have changed since."""
    properties, names = dict(tool.properties if tool else {}), {kind: own for own, kind in TYPES.items()}
    for argument in dict.fromkeys(argument for call in calls for argument in call):
        kind, *others = {names.get(call[argument]) for call in calls if argument in call}
        properties.setdefault(argument, {"type": kind} if kind and not others else {})
    required = [own for own in (tool.required if tool else properties) if all(own in call for call in calls)]
    parameters = {"type": "object", "properties": properties, "required": required}
    return (tool or Tool(name=name)).model_copy(update={"parameters": parameters})
