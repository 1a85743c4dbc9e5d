"""Guessing the next tokens from those seen so far, so that one forward pass can confirm several.

A pass over few rows is bound by reading the weights, and extra rows are nearly free. Guesses never change
what is sampled: a guess is used only when the draw lands on it anyway.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

CONTEXTS = (4, 2, 1)
MAX_GUESSES = 6


class Guesser:
    def __init__(self) -> None:
        self._after: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def learn(self, tokens: Sequence[int]) -> None:
        """Note that the last token followed the ones before it."""
        for size in CONTEXTS:
            self._after[tuple(tokens[-1 - size : -1])][tokens[-1]] += 1

    def guess(self, tokens: Sequence[int], least_chance: float) -> list[int]:
        """As many tokens as will all be right with at least that chance."""
        recent, guesses, chance = list(tokens[-CONTEXTS[0] :]), [], 1.0
        for _ in range(MAX_GUESSES):
            seen = next(filter(None, (self._after.get(tuple(recent[-size:])) for size in CONTEXTS)), None)
            if not seen:
                break
            [(token, count)] = seen.most_common(1)
            chance *= count / (seen.total() + 0.5)
            if chance < least_chance:
                break
            recent.append(token)
            guesses.append(token)
        return guesses
