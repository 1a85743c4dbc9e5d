"""One role's gradient for one step, in pieces small enough for memory and shared between ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean

import torch

from misstep.backends.logprobs import token_logprobs
from misstep.backends.model import Model
from misstep.backends.tree import split_by_size
from misstep.train.ranks import Ranks
from misstep.train.trl_trainers import Reinforced, Row, Supervised

NOTHING = Row([0], [0], [0.0], [0.0], masked=True)


@dataclass(frozen=True)
class Gradients:
    model: Model
    ranks: Ranks
    max_norm: float

    def supervised(self, trainer: Supervised, role: str, rows: Sequence[Row]) -> float:
        """Add the gradient of the rows' weighted mean cross-entropy, and return that mean."""
        total = sum(sum(row.weights) for row in rows)
        with self.model.using(role):
            losses = [trainer.imitate(piece, total) for piece in self._pieces(self.ranks.mine(rows))]
        return sum(self.ranks.gather(losses)) / self.ranks.size

    def reinforced(
        self, trainer: Reinforced, role: str, rows: Sequence[Row], reference: str
    ) -> dict[str, float]:
        """Add the gradient of GRPO's loss. With nothing to learn, it adds none and returns no metrics."""
        total = sum(len(row.ids) for row in rows)
        rows = [row for row in rows if trainer.beta or any(row.weights)]
        if not rows:
            return {}
        pieces = self._pieces(self.ranks.mine(rows))
        # TRL's loss talks to the other ranks, so each must call it equally often, with equally many rows.
        sizes = zip_longest(*self.ranks.gather([list(map(len, pieces))]), fillvalue=0)
        results = []
        for index, size in enumerate(map(max, sizes)):
            piece = pieces[index] if index < len(pieces) else []
            piece += [NOTHING] * (size - len(piece))
            anchor = self.logprobs(reference, piece, trainer.temperature) if trainer.beta else []
            with self.model.using(role):
                results.append(trainer.reinforce(piece, total, anchor))
        results = self.ranks.gather(results)
        gaps = [gap for _, own in results for gap in own]
        loss = {"loss": sum(loss for loss, _ in results) / self.ranks.size}
        return loss | ({"logprob_gap": fmean(gaps), "logprob_gap_max": max(gaps)} if gaps else {})

    @torch.no_grad()
    def logprobs(self, adapter: str, rows: Sequence[Row], temperature: float) -> list[list[float]]:
        """What `adapter` gives each row's sampled tokens."""
        found: dict[int, list[float]] = {}
        with self.model.using(adapter):
            for piece in self._pieces(rows):
                wanted = [range(len(row.prompt), len(row.tokens)) for row in piece]
                values = token_logprobs(self.model, [row.tokens for row in piece], wanted, temperature)
                for row, own in zip(piece, values.split([len(row.ids) for row in piece]), strict=True):
                    found[id(row)] = own.tolist()
        return [found[id(row)] for row in rows]

    def _pieces(self, rows: Sequence[Row]) -> list[list[Row]]:
        budget = self.model.runtime.tree_tokens
        if self.model.uses_tree:
            return [[rows[i] for i in piece] for piece in split_by_size([row.tokens for row in rows], budget)]
        size = max(1, budget // max((len(row.tokens) for row in rows), default=1))
        return [list(rows[start : start + size]) for start in range(0, len(rows), size)]

    def finish(self, role: str) -> float:
        """Average over ranks and clip. Returns the norm before clipping."""
        parameters = self.model.parameters(role)
        self.ranks.average_gradients(parameters)
        return torch.nn.utils.clip_grad_norm_(parameters, self.max_norm, error_if_nonfinite=True).item()
