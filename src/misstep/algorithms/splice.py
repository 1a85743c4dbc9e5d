"""Splicing one plan together from attempts that each met only some of a task's milestones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from misstep.types.episode import Episode, Outcome, Step
from misstep.types.messages import Status
from misstep.types.plan import Call, Plan, parse_plan, renumber
from misstep.types.settings import Format
from misstep.types.tools import ENDINGS, Tool


def met_by(episodes: Sequence[Episode]) -> dict[str, list[Step]]:
    """Return, for each milestone that some episode met, the fewest steps that did it."""
    ways: dict[str, list[Step]] = {}
    for episode in episodes:
        truth = episode.attempts[-1].truth if episode.attempts and not episode.excluded else None
        meeting = {entry.item: entry.step for entry in truth.evidence if entry.step} if truth else {}
        for name, number in meeting.items():
            steps = _leading_to(number, episode.steps, set(meeting.values()))
            if name not in ways or len(steps) < len(ways[name]):
                ways[name] = steps
    return ways


def spliced(ways: Sequence[list[Step]]) -> Plan:
    """Join the ways into one plan, making each call once. Whether it works is for the checker to say."""
    plan: Plan = []
    made: dict[str, int] = {}
    for steps in ways:
        moved: dict[int, int] = {}
        for step in steps:
            if step.action not in made:
                plan += renumber([call_of(step)], len(plan) + 1, moved)
                made[step.action] = len(plan)
            moved[step.number] = made[step.action]
    return plan


def repairs(solved: Episode, failed: Episode, tools: Mapping[str, Tool]) -> Iterator[Plan]:
    """Yield guesses at a repair: the unmet milestones, alone and then with each way to undo harm.

    Each looks up again what it needs. A small planner cannot keep track of the numbers in a log, and this way
    a repair takes the same skill as a first plan.
    """
    ways, attempt = met_by([solved]), failed.attempts[-1]
    rest = [steps for name, steps in ways.items() if not attempt.milestones.get(name)]
    yield spliced(rest)
    wrong, evidence = (attempt.truth.step, attempt.truth.evidence) if attempt.truth else (None, [])
    for harmful in (s for s in failed.steps if s.number == wrong and s.outcome is Outcome.HARMFUL):
        *lead, _ = _leading_to(harmful.number, failed.steps, {entry.step or 0 for entry in evidence})
        undoings = [[*lead, undo] for undo in _undoings(harmful, tools)]
        yield from (spliced([*rest, undo]) for undo in undoings)  # The order in which advice names them.
        yield from (spliced([undo, *rest]) for undo in undoings)
    yield spliced([solved.steps])  # Where an attempt replaces the one before.


def remainder(solved: Episode, failed: Episode) -> Plan:
    """Return the solution's calls that the attempt did not get to. Some steps cannot be taken twice."""
    left = [step for step in solved.steps if step.tool not in ENDINGS]
    for step in failed.steps:
        if left and step.ok and step.action == left[0].action:
            left.pop(0)
    # A result that one refers to has another number in the failed attempt, so its value is written out.
    return renumber((Call(0, s.tool, kwargs=s.arguments) if s.uses else call_of(s) for s in left), 1)


def worked(episode: Episode) -> Plan:
    """Return a played episode's calls that ran, with its last answer unless that was a reply in words."""
    last = episode.steps[-1:] if episode.format is not Format.NATIVE else []
    steps = (s for s in episode.steps if s.status is Status.OK and (s.tool not in ENDINGS or s in last))
    return renumber(map(call_of, steps), 1)


def call_of(step: Step) -> Call:
    return parse_plan(step.call, start=step.number)[0]


def _undoings(harmful: Step, tools: Mapping[str, Tool]) -> Iterator[Step]:
    """Yield a call of each other writing tool that can take the harmful step's arguments."""
    call = call_of(harmful)
    written = tools[harmful.tool].bind(call.args, call.kwargs) if harmful.tool in tools else {}
    for tool in tools.values():
        if not tool.read_only and tool.name != harmful.tool and set(tool.required) <= set(written):
            values = {name: written[name] for name in tool.required}
            args, kwargs = (list(values.values()), {}) if call.args else ([], values)
            undo = replace(call, tool=tool.name, args=args, kwargs=kwargs)
            yield harmful.model_copy(update={"tool": tool.name, "call": str(undo)})


def _leading_to(number: int, log: list[Step], meeting: set[int]) -> list[Step]:
    """Return a step, those that it refers to, and those such as an unlock that act on the same results."""
    needed = {number}
    for step in reversed(log):
        if step.number in needed:
            needed.update(step.uses)
    others = meeting.union(*(step.uses for step in log))
    enablers = {
        step.number
        for step in log
        if step.number < number and step.outcome is Outcome.PROGRESS
        if step.number not in others and needed.issuperset(step.uses)
    }
    return [step for step in log if step.number in needed | enablers]
