"""Turning the probability of a verdict's token into the chance that the verdict is right (Platt scaling)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

EDGE = 1e-6
PRIOR = 0.1
"""The prior pulls the fit towards no change, which keeps it finite on few or separable verdicts."""


class Calibration(NamedTuple):
    """A calibration is a linear map of the log-odds of being solved."""

    slope: float = 1.0
    bias: float = 0.0

    def confidence(self, raw: float | None, is_solved: bool) -> float | None:
        if raw is None or self == UNCALIBRATED:
            return raw
        solved = _sigmoid(self.slope * _logit(raw if is_solved else 1 - raw) + self.bias)
        return solved if is_solved else 1 - solved

    @classmethod
    def fit(cls, scores: Sequence[tuple[float, bool]]) -> "Calibration":
        """Fit by Newton's method, from raw probabilities of being solved and their true labels."""
        solved = sum(truth for _, truth in scores)
        targets = {True: (solved + 1) / (solved + 2), False: 1 / (len(scores) - solved + 2)}
        points = [(_logit(score), targets[truth]) for score, truth in scores]
        slope = bias = 0.0  # Newton's steps overshoot when they start from a confident fit.
        for _ in range(50):
            errors = [(x, (p := _sigmoid(slope * x + bias)) - y, p * (1 - p)) for x, y in points]
            by_slope = PRIOR * (slope - 1) + sum(x * error for x, error, _ in errors)
            by_bias = PRIOR * bias + sum(error for _, error, _ in errors)
            xx, x1, one = (sum(x**power * weight for x, _, weight in errors) for power in (2, 1, 0))
            xx, one = xx + PRIOR, one + PRIOR
            slope -= (one * by_slope - x1 * by_bias) / (xx * one - x1 * x1)
            bias -= (xx * by_bias - x1 * by_slope) / (xx * one - x1 * x1)
        return cls(slope, bias)


UNCALIBRATED = Calibration()


def _logit(probability: float) -> float:
    probability = min(1 - EDGE, max(EDGE, probability))
    return math.log(probability / (1 - probability))


def _sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2
