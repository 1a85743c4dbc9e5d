"""Ridge regression on which words a goal holds, around the mean."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
RIDGE = 10.0
"""Tasks are few, so a word must be seen in about this many before it counts for much."""


class Ridge:
    def __init__(self, goals: Sequence[Sequence[str]]) -> None:
        """Take each goal's distinct words."""
        self._words = sorted(word for word, count in Counter(chain(*goals)).items() if count > 1)
        held = np.array([[word in bag for word in self._words] for bag in map(set, goals)], dtype=float)
        self._mean = held.mean(axis=0)
        centred = held - self._mean
        self._solver = np.linalg.solve(centred @ centred.T + RIDGE * np.eye(len(goals)), centred).T
        self._hat = centred @ self._solver + 1 / len(goals)

    def left_out(self, values: Array) -> Array:
        """Return, for each goal, what a fit to all the others predicts."""
        leverage = np.minimum(self._hat.diagonal(), 1 - 1e-9)[:, None]
        return (self._hat @ values - leverage * values) / (1 - leverage)

    def fit(self, values: Array) -> tuple[list[float], dict[str, list[float]]]:
        """Return the bias and each word's weight, for each column of the values."""
        weights = self._solver @ values
        bias = values.mean(axis=0) - self._mean @ weights
        return bias.tolist(), dict(zip(self._words, weights.tolist(), strict=True))
