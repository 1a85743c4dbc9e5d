"""Giving every step an outcome and an explanation."""

from collections.abc import Awaitable, Callable
from itertools import pairwise

from misstep.core.keys import digest
from misstep.rewards.grader import Grader
from misstep.types.episode import Attempt, Episode, Outcome, Step
from misstep.types.grade import Grade
from misstep.types.messages import Status
from misstep.types.tools import CANNOT, ENDINGS

Replay = Callable[[list[Step]], Awaitable[Grade | None]]
"""A replay runs the given steps alone on fresh state, and returns None if one of them fails."""


async def assign_outcomes(episode: Episode, grader: Grader, replay: Replay) -> None:
    seen: set[str] = set()
    for attempt, before, end in zip(episode.attempts, grader.starts, grader.ends, strict=False):
        steps = episode.steps_of(attempt)
        met: set[str] = set()
        changed: set[int] = set()
        for step in steps:
            after = grader.after[step.number]
            step.state = digest(before.state, sorted(seen))
            step.outcome, step.explanation = _judge(step, before, after, met, episode, grader)
            met.update(name for name in after.milestones if after.milestones[name])
            if after.state != before.state:
                changed.add(step.number)
            if step.ok and (after.state == before.state or step.result not in (None, "ok")):
                seen.add(digest(step.action, step.result))
            before = after
        attempt.success, attempt.score, attempt.milestones = end.success, end.score, end.milestones
        attempt.state = digest(end.state, sorted(seen))
        await _find_enablers(episode, attempt, changed, grader, replay)
        _follow_references(steps)


def _judge(
    step: Step, before: Grade, after: Grade, met: set[str], episode: Episode, grader: Grader
) -> tuple[Outcome, str]:
    if step.fault:
        return Outcome.FAULTED, step.error or f"the result was {step.fault}"
    misled = next(
        (s for s in episode.steps_of(episode.attempts[step.attempt]) if s.fault and s.number in step.uses),
        None,
    )
    if misled:
        return Outcome.FAULTED, f"step {misled.number}'s result was {misled.fault}"
    if not step.ok:
        return Outcome.of_failure(step.status), step.error
    gained = [name for name, now in after.milestones.items() if now and not before.milestones.get(name)]
    lost = [name for name, was in before.milestones.items() if was and not after.milestones.get(name, True)]
    if step.tool in ENDINGS:
        # An answer that the goal itself gave away is no progress while the work is still undone.
        is_earned = gained and not lost and (step.uses or step.tool == CANNOT)
        if after.success or after.score > before.score or is_earned:
            return Outcome.PROGRESS, "the right way to end"
        return Outcome.FAILED, "the wrong way to end"
    twins = [s for s in episode.steps if s.number < step.number and s.ok and s.action == step.action]
    solution = grader.solution.steps if grader.solution else []
    in_solution = sum(known.action == step.action for known in solution) > len(twins)
    if twins and twins[-1].number == step.number - 1 and after.state == before.state:
        # A call that the solution makes again later is still needless straight after itself.
        in_solution &= any(one.action == other.action == step.action for one, other in pairwise(solution))
    if lost and not in_solution:
        return Outcome.HARMFUL, f"breaks: {', '.join(lost)}"
    if set(gained) - met:
        return Outcome.PROGRESS, f"meets: {', '.join(gained)}"
    if after.score != before.score and not (gained or lost):
        outcome = Outcome.PROGRESS if after.score > before.score else Outcome.HARMFUL
        return outcome, f"the score goes from {before.score:.3g} to {after.score:.3g}"
    if in_solution:
        return Outcome.PROGRESS, "a step of the solution"
    if gained:
        return Outcome.REPEATED, "puts back what this attempt undid"
    if twins and after.state == before.state and twins[-1].result == step.result:
        return Outcome.REPEATED, f"the same as step {twins[-1].number}"
    return Outcome.NEUTRAL, "nothing that the goal needs"


async def _find_enablers(
    episode: Episode, attempt: Attempt, changed: set[int], grader: Grader, replay: Replay
) -> None:
    """Mark as progress the steps, like an unlock, that meet no milestone but that later progress needs."""
    steps = episode.steps_of(attempt)
    goal = next((step for step in reversed(steps) if step.outcome is Outcome.PROGRESS), None)
    if goal is None:
        return
    reached = {name for name, met in grader.after[goal.number].milestones.items() if met}
    score = grader.after[goal.number].score
    kept = [step for step in episode.steps if step.number <= goal.number and step.status is Status.OK]
    # From the last back, dropping as it goes, so that of unlock, lock, unlock only the first is needed.
    doubtful = [
        s for s in reversed(steps) if s in kept and s.number in changed and s.outcome is Outcome.NEUTRAL
    ]
    while doubtful:
        step = doubtful.pop(0)
        pairs = (
            [step, other] for other in doubtful if grader.after[step.number].state == _before(other, grader)
        )
        for dropped in ([step], *pairs):
            grade = await replay([s for s in kept if s not in dropped])
            if grade and grade.score >= score and all(grade.milestones.get(name) for name in reached):
                kept = [s for s in kept if s not in dropped]
                doubtful = [s for s in doubtful if s not in dropped]
                break
        else:
            step.outcome, step.explanation = Outcome.PROGRESS, "later progress fails without it"


def _before(step: Step, grader: Grader) -> str:
    earlier = [number for number in grader.after if number < step.number]
    return grader.after[max(earlier)].state if earlier else grader.starts[0].state


def _follow_references(steps: list[Step]) -> None:
    """Mark as progress the steps whose results feed progress.

    This stays within one attempt, so a repair's success never flows back.
    """
    by_number = {step.number: step for step in steps}
    for step in reversed(steps):
        for number in step.uses if step.outcome is Outcome.PROGRESS else ():
            source = by_number.get(number)
            if source and source.outcome is Outcome.REPEATED:
                source = next((s for s in steps if s.action == source.action), source)
            if source and source.outcome is Outcome.NEUTRAL:
                source.outcome, source.explanation = Outcome.PROGRESS, f"feeds step {step.number}"
