"""Guessing the next tokens from those seen so far, so that one forward pass can confirm several.

A pass over few rows is bound by reading the weights, and extra rows are nearly free. Guesses never change
what is sampled: a guess is used only when the draw lands on it anyway.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import itemgetter

CONTEXTS = (4, 2, 1)
MAX_GUESSES = 24
MATCHES, SEARCHED = (24, 12, 6, 3, 2), 8192
"""The end of a text is matched at these lengths against this many of its own tokens, since replies copy."""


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
        """Go on from a whole text, for as many tokens as will all be right with at least that chance."""
        text, guesses, chance = "".join(map(chr, tokens[-SEARCHED:])), [], 1.0
        recent = list(tokens[-CONTEXTS[0] :])
        for _ in range(MAX_GUESSES):
            drafts = sorted([self._likeliest(recent), _copied(text)], key=itemgetter(1), reverse=True)
            (token, token_chance), (rival, rival_chance) = drafts
            chance *= token_chance if token == rival else token_chance * (1 - rival_chance / 2)
            if chance < least_chance:
                break
            recent.append(token)
            guesses.append(token)
            text += chr(token)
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


def _copied(text: str) -> tuple[int, float]:
    """Return what followed the longest earlier match of the text's end, and its chance of doing so again."""
    for size in MATCHES:
        if (start := text.rfind(text[-size:], 0, -1)) >= 0:
            return ord(text[start + size]), size / (size + 1)
    return 0, 0.0
