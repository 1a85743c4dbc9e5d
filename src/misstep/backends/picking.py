"""From rows of logits to tokens."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

SHELF = 128
"""A draw first finds its shelf of this many tokens, which saves a running sum over the whole vocabulary."""


def pick(
    logits: Tensor, rows: Sequence[int], temperature: float, draws: Sequence[float]
) -> Iterator[tuple[int, float]]:
    """Pick a token, with its log-probability, for each of `rows`, which may repeat.

    At temperature 0 it is the likeliest. Otherwise it is where the row's draw, from 0 to 1, falls in the
    cumulative distribution, so that a sample depends on its own draws alone.
    """
    used, index = torch.tensor(rows, device=logits.device).unique(return_inverse=True)
    logits = logits.index_select(0, used) if len(used) < len(logits) else logits
    chances = torch.softmax(logits / temperature if temperature not in (0, 1) else logits, dim=-1)
    if spare := -chances.shape[1] % SHELF:
        chances = functional.pad(chances, (0, spare))
    shelves = chances.unflatten(1, (-1, SHELF))
    if temperature:
        targets = torch.tensor(draws, dtype=torch.float64, device=logits.device)
        shelf, targets = _fall(shelves.sum(dim=-1)[index], targets)
        place, _ = _fall(shelves[index, shelf], targets)
    else:
        shelf = shelves.amax(dim=-1).argmax(dim=-1)[index]
        place = shelves[index, shelf].argmax(dim=-1)
    tokens = shelf * SHELF + place
    return zip(tokens.tolist(), chances[index, tokens].log().tolist(), strict=True)


def _fall(weights: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry that each row's target falls on, and how far through that entry it falls."""
    edges = functional.pad(weights.cumsum(dim=-1, dtype=torch.float64), (1, 0))
    points = targets.clamp(0, 1 - 1e-12).unsqueeze(1) * edges[:, -1:]
    entries = (torch.searchsorted(edges, points, right=True) - 1).clamp(0, weights.shape[1] - 1)
    low, high = edges.gather(1, entries), edges.gather(1, entries + 1)
    return entries[:, 0], ((points - low) / (high - low))[:, 0]
