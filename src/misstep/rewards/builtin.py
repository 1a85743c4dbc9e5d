"""The built-in rewards. Each has the signature that a user's own has: `(episode, attempt) -> Score`."""

from collections.abc import Callable
from typing import Any

from misstep.types.episode import CRITIC, PLANNER, Attempt, Episode, Outcome, Score
from misstep.types.messages import Status
from misstep.types.reflection import Cause, Next, Reflection
from misstep.types.tools import ANSWER, CANNOT

NOT_DERIVABLE = Score(0.0, "the truth cannot be derived")
"""A reward returns this very object for a part that is left out of the total."""
STEPS = "steps"
QUITTING = -0.25
"""Quitting scores below a wrong step's 0, so that trying and failing always beats stopping short."""


def success(episode: Episode, attempt: Attempt) -> Score:
    missing = [name for name, met in attempt.milestones.items() if not met]
    return Score(
        attempt.score or 0.0, "solved" if attempt.success else f"not met: {', '.join(missing) or 'goal'}"
    )


def plan_format(episode: Episode, attempt: Attempt) -> Score:
    """Penalise only text that is no plan at all.

    A penalty for every error would teach the planner to quit.
    """
    steps = episode.steps_of(attempt)
    if not steps:
        return Score(0.0, "no steps")
    malformed = next((step for step in steps if step.status is Status.INVALID and not step.tool), None)
    return (
        Score(0.0, f"step {malformed.number}: {malformed.error}") if malformed else Score(1.0, "well formed")
    )


def step_scores(episode: Episode, attempt: Attempt) -> list[float | None]:
    """Return a score for each step, then one for the decision to stop.

    A score is None where the agent is not to blame.
    """
    scores: list[float | None] = []
    for step in episode.steps_of(attempt):
        if step.outcome is Outcome.FAULTED:
            scores.append(None)
        elif step.outcome is Outcome.FAILED and (
            step.tool == CANNOT or (step.tool == ANSWER and not step.uses)
        ):
            scores.append(QUITTING)  # An answer drawn from a result is a try, and any other a guess.
        else:
            scores.append(float(step.outcome is Outcome.PROGRESS))
    return [*scores, None if None in scores else 1.0 if attempt.success else QUITTING]


def steps(episode: Episode, attempt: Attempt) -> Score:
    """Return the mean step score, for tracking only.

    Its weight scales the same-state step advantage, and it is never in the total.
    """
    scores = [score for score in step_scores(episode, attempt) if score is not None]
    outcomes = ", ".join(str(step.outcome) for step in episode.steps_of(attempt))
    return Score(sum(scores) / max(1, len(scores)), outcomes or "no steps")


def _both(episode: Episode, attempt: Attempt) -> tuple[Reflection, Reflection]:
    reflection = episode.reflection_on(attempt)
    assert reflection and attempt.truth
    return reflection, attempt.truth


def _compare(predicted: object, true: object) -> Score:
    return Score(float(predicted == true), f"said {predicted or 'none'}, truly {true or 'none'}")


def verdict(episode: Episode, attempt: Attempt) -> Score:
    reflection, truth = _both(episode, attempt)
    return _compare(reflection.verdict, truth.verdict)


def step(episode: Episode, attempt: Attempt) -> Score:
    reflection, truth = _both(episode, attempt)
    if truth.step is None and truth.cause is not Cause.MISSING_STEP:
        return NOT_DERIVABLE
    return Score(0.0, "said solved") if reflection.is_solved else _compare(reflection.step, truth.step)


def cause(episode: Episode, attempt: Attempt) -> Score:
    reflection, truth = _both(episode, attempt)
    return NOT_DERIVABLE if truth.cause is None else _compare(reflection.cause, truth.cause)


def next_move(episode: Episode, attempt: Attempt) -> Score:
    reflection, truth = _both(episode, attempt)
    return _compare(reflection.next, truth.next)


def evidence(episode: Episode, attempt: Attempt) -> Score:
    """Score the overlap (F1) of the critic's checklist with the oracle's."""
    listed, true = ({str(entry).casefold() for entry in r.evidence} for r in _both(episode, attempt))
    return Score(
        2 * len(listed & true) / (len(listed) + len(true)), f"{len(listed & true)} of {len(true)} right"
    )


def reflection_format(episode: Episode, attempt: Attempt) -> Score:
    reflection, _ = _both(episode, attempt)
    return Score(float(not reflection.problem), reflection.problem or "well formed")


def repair(episode: Episode, attempt: Attempt) -> Score:
    reflection, truth = _both(episode, attempt)
    following = episode.attempts[attempt.index + 1 : attempt.index + 2]
    if truth.next not in (Next.REPLAN, Next.RETRY) or (reflection.next is truth.next and not following):
        return NOT_DERIVABLE
    repaired = bool(following and following[0].success)
    return Score(float(repaired), "the next attempt succeeded" if repaired else "not repaired")


BUILT_IN: dict[str, tuple[str, float, Callable[[Episode, Attempt], Any]]] = {
    "success": (PLANNER, 1.0, success),
    STEPS: (PLANNER, 1.0, steps),
    "format": (PLANNER, 0.1, plan_format),
    "verdict": (CRITIC, 1.0, verdict),
    "evidence": (CRITIC, 0.5, evidence),
    "step": (CRITIC, 0.25, step),
    "cause": (CRITIC, 0.25, cause),
    "next": (CRITIC, 0.25, next_move),
    "repair": (CRITIC, 0.25, repair),
    "reflection_format": (CRITIC, 0.1, reflection_format),
}
"""Each reward's name maps to the role that it trains, its default weight, and its function."""
