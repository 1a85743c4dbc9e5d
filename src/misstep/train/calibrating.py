"""Fitting a critic's calibration to graded dev episodes."""

from collections.abc import Iterator, Sequence

from misstep.algorithms.change_reviews import wrong_change
from misstep.rollouts.review_metrics import reviews_in, scores_in
from misstep.types.calibration import EVEN, UNCALIBRATED, Calibration, Weighing, Weights
from misstep.types.episode import Episode

FEWEST = 5
"""Weights may overrule the critic, so they need this many successes and as many failures."""
HOLDING_NOTHING = Calibration(change=Weights(0.0, 0.0, 1.0))
"""Under this each change is reviewed and then run, so that its outcome is known."""
ALWAYS_HELD = 0.25
"""A change with a lower chance of being right is held, whatever that cost on the dev tasks."""
Cases = list[tuple[Weighing, bool]]


def calibration_from(episodes: Sequence[Episode]) -> Calibration:
    """Fit all but `erred`, to episodes in which the critic's word stood and no change was held."""
    scores = scores_in(reviews_in(episodes))
    alone = Calibration.fit(scores) if len({truth for _, truth in scores}) == 2 else UNCALIBRATED
    changes = [case for episode in episodes if episode.is_measured for case in _change_in(episode)]
    return alone._replace(verdict=_fitted(_verdicts(episodes, erred=False)), change=_fitted(changes))


def with_errors(calibration: Calibration, episodes: Sequence[Episode]) -> Calibration:
    """Fit `erred`, where changes could be held. It passes no failure, so it needs no success."""
    cases = _verdicts(episodes, erred=True)
    return calibration._replace(erred=Weights.fit(cases) if len(cases) >= FEWEST else None)


def hold_threshold(unheld: Sequence[Episode], held: Sequence[Episode]) -> float:
    """Return the highest threshold, up to even, at which holding changes lowers no mean score.

    The same tasks were played with nothing held, and with changes held below an even chance.
    """
    gains = [
        (chance, (episode.score or 0) - (other.score or 0))
        for other, episode in zip(unheld, held, strict=True)
        if other.is_measured and episode.is_measured and (chance := _first_hold(episode)) is not None
    ]
    tried = {EVEN, *(chance for chance, _ in gains)}
    free = (most for most in tried if sum(gain for chance, gain in gains if chance < most) >= -1e-9)
    return max(ALWAYS_HELD, *free)


def _first_hold(episode: Episode) -> float | None:
    chances = (turn.weighing.chance for turn in episode.asides if turn.weighing)
    return next((chance for chance in chances if chance is not None and chance < EVEN), None)


def _fitted(cases: Cases) -> Weights | None:
    solved = sum(truth for _, truth in cases)
    return Weights.fit(cases) if min(solved, len(cases) - solved) >= FEWEST else None


def _verdicts(episodes: Sequence[Episode], erred: bool) -> Cases:
    return [
        (review.weighing, bool(review.attempt.success))
        for review in reviews_in(episodes)
        if review.weighing and review.has_erred == erred
    ]


def _change_in(episode: Episode) -> Iterator[tuple[Weighing, bool]]:
    """Yield the first attempt's wrong change, or else its first, which is right if the attempt succeeded.

    Later changes of a success are left out: they are many and easy, and would tilt the fit towards running.
    """
    weighings = {turn.about: turn.weighing for turn in episode.asides}
    for attempt in episode.attempts[:1]:
        changes = [step for step in episode.steps_of(attempt) if step.may_have_written and not step.routine]
        wrong = None if attempt.success else wrong_change(episode)
        for step in [wrong] if wrong and wrong in changes else changes[:1]:
            if weighing := weighings.get(step.key):
                yield weighing, bool(attempt.success)
