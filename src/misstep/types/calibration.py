"""Turning models' token probabilities into the chance of success, by logistic regression on dev tasks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

EDGE = 1e-6
EVEN = 0.5
PRIOR = 0.1
"""The prior pulls each weight towards its usual value, which keeps it finite on few or separable cases."""


class Weighing(BaseModel):
    """A weighing holds what each role's token probabilities say for success, on a scale like log-odds."""

    critic: float
    planner: float
    is_repair: bool = False
    chance: float | None = None
    """This is the chance of success that decided the review. Without one, the critic's word stood."""


class Weights(NamedTuple):
    critic: float
    planner: float
    bias: float
    repair: float = 0.0
    """This counts against a repair, which follows the critic's advice and so shares its misreadings."""

    def chance(self, weighing: Weighing) -> float:
        return _sigmoid(float(np.dot(self, _row(weighing))))

    @classmethod
    def fit(cls, cases: Sequence[tuple[Weighing, bool]]) -> "Weights":
        """Fit the weights. A role that would count against itself is left out, as is a bonus for repairs."""
        truths = [truth for _, truth in cases]
        rows = np.array([_row(weighing) for weighing, _ in cases])
        while True:
            weights = cls(*_regress(rows, truths, (0, 0, 0, 0)))
            if min(signed := weights._replace(bias=0)) >= 0:
                return weights
            rows[:, np.argmin(signed)] = 0


class Calibration(NamedTuple):
    slope: float = 1.0
    bias: float = 0.0
    """The slope and the bias map the critic's own log-odds of being solved (Platt scaling)."""
    verdict: Weights | None = None
    """These weights decide whether an attempt with no error is solved."""
    erred: Weights | None = None
    """These judge an attempt with an error, or a change that was held."""
    change: Weights | None = None
    """These give the chance that a change is right."""
    hold_below: float = EVEN
    """A change is held if that chance is below this."""

    @property
    def weights(self) -> dict[str, Weights]:
        return {name: value for name, value in self._asdict().items() if isinstance(value, Weights)}

    def confidence(self, raw: float | None, is_solved: bool) -> float | None:
        if raw is None or self[:2] == UNCALIBRATED[:2]:
            return raw
        solved = _sigmoid(self.slope * _logit(raw if is_solved else 1 - raw) + self.bias)
        return solved if is_solved else 1 - solved

    @classmethod
    def fit(cls, scores: Sequence[tuple[float, bool]]) -> "Calibration":
        """Fit the slope and the bias, from raw probabilities of being solved and their true labels."""
        rows = np.array([(_logit(score), 1.0) for score, _ in scores])
        slope, bias = _regress(rows, [truth for _, truth in scores], UNCALIBRATED[:2])
        return cls(slope, bias)


UNCALIBRATED = Calibration()


def _row(weighing: Weighing) -> tuple[float, ...]:
    return weighing.critic, weighing.planner, 1.0, -float(weighing.is_repair)


def _regress(rows: np.ndarray, truths: Sequence[bool], usual: Sequence[float]) -> list[float]:
    """Fit a logistic regression by Newton's method, with Platt's softened targets."""
    solved = sum(truths)
    targets = np.where(truths, (solved + 1) / (solved + 2), 1 / (len(truths) - solved + 2))
    weights = np.zeros(len(usual))  # Newton's steps overshoot when they start from a confident fit.
    for _ in range(50):
        chances = (1 + np.tanh(rows @ weights / 2)) / 2
        gradient = rows.T @ (chances - targets) + PRIOR * (weights - usual)
        curvature = (rows.T * chances * (1 - chances)) @ rows + PRIOR * np.eye(len(usual))
        weights -= np.linalg.solve(curvature, gradient)
    return weights.tolist()


def _logit(probability: float) -> float:
    probability = min(1 - EDGE, max(EDGE, probability))
    return math.log(probability / (1 - probability))


def _sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2
