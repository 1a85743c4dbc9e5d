"""Weighing the critic's word against how sure the planner was of its calls.

A small critic misses much of what only a second look at the results would show. The planner's own
probabilities often give those mistakes away, and cost nothing.
"""

import math
import re

from misstep.render.critic import HOLD, RUN
from misstep.render.replies import verdict_token
from misstep.types.calibration import EVEN, Calibration, Weighing, Weights
from misstep.types.episode import LARGE, PLANNER, Episode, Step, Turn
from misstep.types.messages import Status
from misstep.types.reflection import Next, Reflection, Verdict

NOISE = 0.01
"""Log-probabilities nearer to zero than this differ mostly by rounding."""
OBJECTED = 0.499
"""A failed verdict, from a critic that has any weight, keeps the chance below even."""
DOUBT = "check this work, which is more likely wrong than right"


def lets_run(episode: Episode, review: Turn, calibration: Calibration) -> bool:
    """Return whether the change that the turn reviews may run."""
    if not (answer := re.match(rf"\W*({RUN}|{HOLD})\b", review.text.lower())):
        return False
    approves = answer[1] == RUN
    turns = [written[-1] for written in _writing(episode)]  # Those that wrote this change and the held ones.
    chance = _chance(episode, review, 1, approves, turns, calibration.change)
    return approves if chance is None else chance >= calibration.hold_below


def change_confidence(episode: Episode, change: Step, calibration: Calibration) -> float:
    """Return the weighed review of the change, or the planner's probability of all its calls so far.

    The second serves wherever the critic has no weight. It also falls on look-ups of an unfamiliar kind.
    """
    if calibration.change and calibration.change.critic:
        weighing = next((turn.weighing for turn in episode.asides if turn.about == change.key), None)
        if weighing and weighing.chance is not None:
            return weighing.chance
    return math.exp(sum(turn.deciding_logprob for turn in episode.turns if turn.role == PLANNER))


def weighed(episode: Episode, review: Turn, reflection: Reflection, calibration: Calibration) -> Reflection:
    """Return the reflection on the last attempt, with the likelier verdict and its calibrated confidence.

    A failure stands after an error, and where the critic asks for anything but a new plan.
    """
    attempt, place, chance = episode.attempts[-1], verdict_token(review), None
    has_erred = episode.has_erred(attempt)
    if place is not None and not (reflection.problem or attempt.milestone):
        turns = [turn for written in _writing(episode) for turn in written]
        weights = calibration.erred if has_erred else calibration.verdict
        # Where tasks are harder than the dev tasks, a fit that overrules failed verdicts passes failures.
        most = OBJECTED if weights and weights.critic and not reflection.is_solved else 1.0
        chance = _chance(episode, review, place + 1, reflection.is_solved, turns, weights, most)
    if chance is None:
        confidence = calibration.confidence(reflection.confidence, reflection.is_solved)
        return reflection.model_copy(update={"confidence": confidence})
    overruled = Reflection(evidence=reflection.evidence, overruled=True)
    if reflection.is_solved and chance < EVEN:
        reflection = overruled.model_copy(
            update={"verdict": Verdict.FAILED, "next": Next.ESCALATE, "advice": DOUBT}
        )
    elif reflection.next is Next.REPLAN and chance >= EVEN and not has_erred:
        reflection = overruled.model_copy(update={"verdict": Verdict.SOLVED, "next": Next.FINISH})
    return reflection.model_copy(update={"confidence": chance if reflection.is_solved else 1 - chance})


def _chance(
    episode: Episode,
    review: Turn,
    tokens: int,
    approves: bool,
    turns: list[Turn],
    weights: Weights | None,
    most: float = 1.0,
) -> float | None:
    """Weigh a review, whose first `tokens` lead to its decision, against the planner's `turns`.

    The result is noted on the review, so that a replay decides alike.
    """
    if review.weighing and review.weighing.chance is not None:
        return review.weighing.chance
    if not (turns and all(turn.logprobs for turn in [review, *turns])):
        return None
    critic = sum([*(episode.checklist.logprobs if episode.checklist else ()), *review.logprobs[:tokens]])
    certainty, planner = math.log1p(1 / (NOISE - critic)), sum(turn.deciding_logprob for turn in turns)
    weighing = Weighing(
        critic=certainty if approves else -certainty,
        planner=-math.log(NOISE - planner),
        is_repair=len(episode.attempts) > 1,
    )
    if weights:
        weighing.chance = min(weights.chance(weighing), most)
    review.weighing = weighing
    return weighing.chance


def _writing(episode: Episode) -> list[list[Turn]]:
    """Return the small planner's turns in its last attempt, and in each held attempt just before that.

    Those count too, since a planner is sure of a call that it only repeats.
    """
    attempts: list[list[Turn]] = []
    for attempt in reversed(episode.attempts):
        if attempts and all(step.status is not Status.HELD for step in episode.steps_of(attempt)):
            break
        written = episode.turns_of(attempt).values()
        if any(turn.role in LARGE.values() for turn in written):
            break
        attempts += filter(None, [[turn for turn in written if turn.role == PLANNER]])
    return attempts
