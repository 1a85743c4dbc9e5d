"""Stitching one plan together from attempts that each met only some of a task's milestones."""

from collections.abc import Sequence

from misstep.core.episode import Episode, Outcome, Step
from misstep.core.plan import Plan, renumber
from misstep.train.breaks import call_of


def met_by(episodes: Sequence[Episode]) -> dict[str, list[Step]]:
    """For each milestone that some episode met, the fewest steps that did it."""
    ways: dict[str, list[Step]] = {}
    for episode in episodes:
        truth = episode.attempts[-1].truth if episode.attempts and not episode.excluded else None
        meeting = {entry.item: entry.step for entry in truth.evidence if entry.step} if truth else {}
        for name, number in meeting.items():
            steps = _leading_to(number, episode.steps, set(meeting.values()))
            if name not in ways or len(steps) < len(ways[name]):
                ways[name] = steps
    return ways


def stitched(ways: Sequence[list[Step]]) -> Plan:
    """The ways one after another, with each call made once. Whether that works is for the checker to say."""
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


def _leading_to(number: int, log: list[Step], meeting: set[int]) -> list[Step]:
    """A step, those that it refers to, and those such as an unlock that act on the same results."""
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
