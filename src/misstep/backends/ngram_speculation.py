"""Guessing the next tokens from those seen so far, so that one forward pass can confirm several.

A pass over few rows is bound by reading the weights, and extra rows are nearly free. Guesses never change
what is sampled: a guess is used only when the draw lands on it anyway.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

CONTEXTS = (4, 2, 1)
MAX_GUESSES = 12


class NgramSpeculator:
    def __init__(self) -> None:
        self._after: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def learn(self, tokens: Sequence[int]) -> None:
        """Note that the last token followed the ones before it."""
        for size in CONTEXTS:
            self._after[tuple(tokens[-1 - size : -1])][tokens[-1]] += 1

    def read(self, tokens: Sequence[int], start: int) -> None:
        """Learn each token from `start` on."""
        for end in range(max(1, start), len(tokens)):
            self.learn(tokens[max(0, end - CONTEXTS[0]) : end + 1])

    def guess(self, tokens: Sequence[int], least_chance: float) -> list[int]:
        """Return as many tokens as will all be right with at least that chance."""
        recent, guesses, chance = list(tokens[-CONTEXTS[0] :]), [], 1.0
        for _ in range(MAX_GUESSES):
            token, token_chance = self._likeliest(recent)
            chance *= token_chance
            if chance < least_chance:
                break
            recent.append(token)
            guesses.append(token)
        return guesses

    def _likeliest(self, recent: list[int]) -> tuple[int, float]:
        """Return the likeliest next token and its chance.

        Each context leaves to the shorter ones a share that grows with how varied its followers were.
        """
        chances: defaultdict[int, float] = defaultdict(float)
        left = 1.0
        for seen in filter(None, (self._after.get(tuple(recent[-size:])) for size in CONTEXTS)):
            total, doubt = seen.total(), len(seen) / 2
            for token, count in seen.most_common(3):
                chances[token] += left * count / (total + doubt)
            left *= doubt / (total + doubt)
        return max(chances.items(), key=lambda item: item[1], default=(0, 0.0))
