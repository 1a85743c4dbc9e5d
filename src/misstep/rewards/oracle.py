"""The reflection that a critic who knew the grade would write: its target, and what it is scored against."""

from misstep.core.values import one_line
from misstep.render.matches import name_of
from misstep.rewards.grader import Grader
from misstep.types.episode import Attempt, Episode, Fault, Outcome, Step, answer_in
from misstep.types.grade import ANSWERED, GOAL
from misstep.types.messages import Status
from misstep.types.plan import parse_plan
from misstep.types.reflection import Cause, Evidence, Next, Reflection, Verdict
from misstep.types.task import Prose
from misstep.types.tools import ENDINGS


def oracle_reflection(episode: Episode, attempt: Attempt, grader: Grader) -> Reflection:
    log = [step for step in episode.steps if step.attempt <= attempt.index]
    evidence = _checklist(log, attempt, grader)
    if attempt.success:
        return Reflection(evidence=evidence, verdict=Verdict.SOLVED, next=Next.FINISH)
    wrong = _first_wrong(log, attempt, grader)
    if wrong is None or _cause(wrong, log, episode, grader) is Cause.MISSING_STEP:
        wrong = _stand_in(wrong, log, attempt, grader) or wrong
    failed = Reflection(evidence=evidence, verdict=Verdict.FAILED, step=wrong.number if wrong else None)
    if grader.declinable[attempt.index] or (wrong and _is_lost(wrong, grader)):
        failed.cause, failed.next, failed.advice = Cause.IMPOSSIBLE, Next.GIVE_UP, "this cannot be done"
    elif wrong and _may_pass(wrong, log):
        failed.cause, failed.next, failed.advice = Cause.TRANSIENT, Next.RETRY, f"retry {wrong.number}"
    else:
        failed.cause = _cause(wrong, log, episode, grader)
        guards = grader.starts[0].milestones
        to_do = [entry.item for entry in evidence if not entry.step and not guards.get(entry.item)]
        is_harm = wrong and wrong.outcome is Outcome.HARMFUL
        undo = [f"undo {name_of(wrong, grader.task.goal)}"] if wrong and is_harm else []
        failed.advice = one_line(", ".join(to_do + undo)) or (f"fix {wrong.number}" if wrong else "")
    return failed


def _is_lost(wrong: Step, grader: Grader) -> bool:
    """Return whether the step's tool is gone for good, and no known solution does without it."""
    needed = grader.solution is None or any(step.tool == wrong.tool for step in grader.solution.steps)
    return wrong.fault is Fault.LASTING and needed


def _may_pass(wrong: Step, log: list[Step]) -> bool:
    """Return whether running the step again is safe, and may be all that is needed."""
    if wrong.ok and wrong.fault:
        users = [step for step in log if wrong.number in step.uses]
        return bool(users) and not any(step.ok for step in users)
    return wrong.status in (Status.TIMEOUT, Status.DOWN) or wrong.fault in (Fault.RATE_LIMIT, Fault.TRANSIENT)


def _checklist(log: list[Step], attempt: Attempt, grader: Grader) -> list[Evidence]:
    """List each milestone with the step that met it.

    Milestones that hold from the start, such as "no other change", are listed only once broken.
    """
    checklist = []
    for name, met in attempt.milestones.items():
        if not met:
            checklist.append(Evidence(item=name, step=None))
        elif not grader.starts[0].milestones.get(name):
            checklist.append(Evidence(item=name, step=_last_change(name, log, grader)))
    return checklist or [Evidence(item=GOAL, step=log[-1].number if log and attempt.success else None)]


def _last_change(milestone: str, log: list[Step], grader: Grader) -> int | None:
    """Return the number of the step since which a milestone has stood as it does now."""
    value, since = grader.starts[0].milestones.get(milestone), None
    for step in log:
        now = grader.after[step.number].milestones.get(milestone)
        if now != value:
            value, since = now, step.number
    return since


def _first_wrong(log: list[Step], attempt: Attempt, grader: Grader) -> Step | None:
    """Return the step to blame for a failed attempt.

    That is harm that still stands, from any attempt, or else this attempt's first error or misleading result.
    """
    unrepaired = {_last_change(name, log, grader) for name, met in attempt.milestones.items() if not met}
    for step in log:
        if step.outcome is Outcome.HARMFUL:
            if step.number in unrepaired:
                return step
        elif step.attempt == attempt.index and (
            not step.ok
            or (step.outcome is Outcome.FAILED and not _only_signs_off(step, attempt))
            or (step.fault and any(step.number in later.uses for later in log))
        ):
            return step
    return None


def _only_signs_off(step: Step, attempt: Attempt) -> bool:
    """Return whether the step is just the end: the right answer, or words where none was asked for."""
    is_words = isinstance(answer_in([step]), Prose)
    return step.tool in ENDINGS and attempt.milestones.get(ANSWERED, is_words)


def _stand_in(wrong: Step | None, log: list[Step], attempt: Attempt, grader: Grader) -> Step | None:
    """Return the useless step that was taken in place of a missing step of the solution."""
    useless = (
        step
        for step in log
        if step.attempt == attempt.index and step.outcome is Outcome.NEUTRAL
        if wrong is None or step.number < wrong.number
    )
    return next(useless, None) if grader.solution else None


def _cause(wrong: Step | None, log: list[Step], episode: Episode, grader: Grader) -> Cause | None:
    if wrong is None:
        # A step that did nothing for the goal may be the missing one, done wrongly.
        return None if any(step.outcome is Outcome.NEUTRAL for step in log) else Cause.MISSING_STEP
    if wrong.status is Status.UNKNOWN or wrong.fault not in (None, Fault.LASTING):
        return Cause.TRANSIENT
    if wrong.status is Status.INVALID and wrong.tool not in grader.env.tools | ENDINGS:
        return Cause.WRONG_TOOL if wrong.tool else None
    if grader.solution is None:
        return None
    made = {step.action for step in log if step.ok and step is not wrong}
    left = [step for step in grader.solution.steps if step.action not in made]
    position = next((i for i, step in enumerate(left) if wrong.action == step.action), None)
    if position:  # The call is right, but something had to come before it.
        turn = episode.attempts[wrong.attempt].turn
        is_plan = turn is not None and not episode.turns[turn].message
        planned = parse_plan(episode.turns[turn or 0].text) if is_plan else []
        comes_later = any(call.line > wrong.line and call.tool == left[0].tool for call in planned)
        return Cause.WRONG_ORDER if comes_later else Cause.MISSING_STEP
    if position == 0:
        return None
    if any(step.tool == wrong.tool for step in left):
        return Cause.WRONG_ARGUMENT
    return Cause.WRONG_TOOL if left else Cause.REDUNDANT_STEP
