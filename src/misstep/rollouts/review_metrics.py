"""How good the critic's reflections were."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from misstep.render.log import log_line
from misstep.render.matches import drafted
from misstep.rollouts.rates import share
from misstep.types.calibration import Weighing
from misstep.types.episode import Attempt, Episode
from misstep.types.reflection import Cause, Evidence, Reflection, Verdict

BINS = 10


class Review(NamedTuple):
    episode: Episode
    attempt: Attempt
    reflection: Reflection

    @property
    def has_erred(self) -> bool:
        return self.episode.has_erred(self.attempt)

    @property
    def weighing(self) -> Weighing | None:
        return self.episode.turns[self.attempt.critic_turn or 0].weighing


def reviews_in(episodes: Sequence[Episode]) -> list[Review]:
    """Return the reviews of whole goals. A milestone's is left out, since the grade is of the goal."""
    attempts = ((e, a) for e in episodes if e.is_measured for a in e.attempts if not a.milestone)
    return [Review(e, a, reflection) for e, a in attempts if (reflection := e.reflection_on(a))]


def scores_in(reviews: Sequence[Review]) -> list[tuple[float, bool]]:
    """Return each verdict's probability that the task is solved, paired with whether it was."""
    return [(r.score, bool(a.success)) for _, a, r in reviews if r.verdict and r.confidence is not None]


def measure_reviews(reviews: Sequence[Review]) -> dict[str, Any]:
    silent = [review.reflection for review in reviews if not (review.attempt.success or review.has_erred)]
    failed = [(reflection, a.truth) for _, a, reflection in reviews if a.truth and not a.success]
    scores = scores_in(reviews)
    weighed = [(r.weighing, bool(r.attempt.success)) for r in reviews if r.weighing and not r.has_erred]
    return {
        "silent_mistakes": len(silent),
        "silent_mistakes_caught": share(reflection.verdict is Verdict.FAILED for reflection in silent),
        "solved_recall": share(reflection.is_solved for _, a, reflection in reviews if a.success),
        "verdict_accuracy": share(
            reflection.verdict is a.truth.verdict for _, a, reflection in reviews if a.truth
        ),
        "step_accuracy": share(
            reflection.verdict is Verdict.FAILED and reflection.step == truth.step
            for reflection, truth in failed
            if _has_step(truth)
        ),
        "cause_accuracy": share(
            reflection.cause is truth.cause for reflection, truth in failed if truth.cause
        ),
        "verdict_auroc": _auroc(scores),
        "critic_auroc": _auroc([(weighing.critic, truth) for weighing, truth in weighed]),
        "planner_auroc": _auroc([(weighing.planner, truth) for weighing, truth in weighed]),
        **_by_rules(reviews),
        "brier": fmean((score - truth) ** 2 for score, truth in scores) if scores else None,
        "calibration_error": _calibration_error(scores) if scores else None,
        "groundedness": share(
            _is_grounded(e, review) for review in reviews for e in review.reflection.evidence
        ),
    }


def _by_rules(reviews: Sequence[Review]) -> dict[str, float | None]:
    """Score what the rules alone would say: the checklist's matches if there is one, or else any error."""
    verdicts, steps = [], []
    for episode, attempt, _ in reviews:
        log = [step for step in episode.steps if step.attempt <= attempt.index]
        is_solved, wrong = drafted(episode.checklist.text if episode.checklist else "", log)
        verdicts.append(is_solved == attempt.success)
        if (truth := attempt.truth) and not attempt.success and _has_step(truth):
            steps.append(not is_solved and (wrong.number if wrong else None) == truth.step)
    return {"rules_verdict_accuracy": share(verdicts), "rules_step_accuracy": share(steps)}


def _has_step(truth: Reflection) -> bool:
    """Return whether it is known which step was wrong, or that none was."""
    return bool(truth.step) or truth.cause is Cause.MISSING_STEP


def _auroc(scores: list[tuple[float, bool]]) -> float | None:
    """Return the chance that a solved attempt outscores a failed one, with ties as half."""
    failed = sorted(score for score, truth in scores if not truth)
    below = [bisect_left(failed, score) + bisect_right(failed, score) for score, truth in scores if truth]
    return fmean(below) / (2 * len(failed)) if below and failed else None


def _calibration_error(scores: list[tuple[float, bool]]) -> float:
    gaps = [0.0] * BINS
    for score, truth in scores:
        gaps[min(BINS - 1, int(score * BINS))] += score - truth
    return sum(map(abs, gaps)) / len(scores)


def _is_grounded(entry: Evidence, review: Review) -> bool:
    """Return whether a checklist entry is grounded in the episode.

    It must cite a step that ran, if any, and name a milestone or use only words of the goal and the log.
    """
    episode, attempt, _ = review
    log = [step for step in episode.steps if step.attempt <= attempt.index]
    if entry.step and not any(step.number == entry.step and step.ok for step in log):
        return False
    known = _words(" ".join([episode.task.goal, *(log_line(step, 10**5) for step in log)]))
    return _words(entry.item) in map(_words, attempt.milestones) or _words(entry.item) <= known


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
