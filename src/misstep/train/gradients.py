"""One role's gradient for one step, in pieces small enough for memory and shared between ranks."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import TypeVar

import torch

from misstep.backends.hardware import release_memory, runs_out
from misstep.backends.logprobs import token_logprobs
from misstep.backends.model import Model
from misstep.backends.pieces import Fork, into_paths, split_at_forks, split_by_size
from misstep.core.errors import UserError
from misstep.train.ranks import Ranks
from misstep.train.trl_trainers import Reinforced, Supervised
from misstep.types.sample import Sample

Result = TypeVar("Result")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gradients:
    model: Model
    ranks: Ranks
    max_norm: float

    def supervised(self, trainer: Supervised, role: str, rows: Sequence[Sample]) -> float:
        """Find the gradient of the rows' weighted mean cross-entropy, and return that mean."""
        total = sum(sum(row.weights) for row in rows)

        with self.model.using(role):
            losses = self._in_pieces(lambda piece: trainer.imitate(piece, total), self.ranks.mine(rows), role)
        return sum(self.ranks.gather(losses)) / self.ranks.size

    def reinforced(
        self, trainer: Reinforced, role: str, rows: Sequence[Sample], reference: str
    ) -> dict[str, float]:
        """Find the gradient of GRPO's loss. With nothing to learn, it leaves none and returns no metrics."""
        total = sum(len(row.ids) for row in rows)
        rows = [row for row in rows if trainer.beta or any(row.weights)]
        if not rows:
            return {}

        rows = list(self.ranks.mine(rows))
        anchors = self.logprobs(reference, rows, trainer.temperature) if trainer.beta else []
        anchor_of = dict(zip(map(id, rows), anchors, strict=False))

        def reinforce(piece: list[Sample]) -> tuple[float, list[float]]:
            return trainer.reinforce(piece, total, [anchor_of[id(row)] for row in piece if anchors])

        with self.model.using(role):
            results = self.ranks.gather(self._in_pieces(reinforce, rows, role))
        gaps = [gap for _, piece_gaps in results for gap in piece_gaps]
        loss = {"loss": sum(loss for loss, _ in results) / self.ranks.size}
        return loss | ({"logprob_gap": fmean(gaps), "logprob_gap_max": max(gaps)} if gaps else {})

    @torch.no_grad()
    def logprobs(self, adapter: str, rows: Sequence[Sample], temperature: float) -> list[list[float]]:
        """Return the log-probabilities that `adapter` gives each row's sampled tokens."""
        by_row: dict[int, list[float]] = {}

        def read(piece: list[Sample]) -> None:
            wanted = [range(len(row.prompt), len(row.tokens)) for row in piece]
            values = token_logprobs(self.model, [row.tokens for row in piece], wanted, temperature)
            for row, logprobs in zip(piece, values.split([len(row.ids) for row in piece]), strict=True):
                by_row[id(row)] = logprobs.tolist()

        with self.model.using(adapter):
            self._in_pieces(read, rows)
        return [by_row[id(row)] for row in rows]

    def _in_pieces(
        self, work: Callable[[list[Sample]], Result], rows: Sequence[Sample], role: str = ""
    ) -> list[Result]:
        """Run `work` on each piece, with the stems above it held.

        Out of memory, it starts over in smaller pieces, since a piece may have added half its gradient.
        """
        results: list[Result] = []
        running: list[Sample] = []

        def visit(fork: Fork) -> None:
            with self.model.holding(fork.stem):
                for branch in fork.branches:
                    if isinstance(branch, Fork):
                        visit(branch)
                    else:
                        running[:] = (rows[index] for index in branch)
                        results.append(work(list(running)))
                        running.clear()

        if not runs_out(lambda: visit(self._split(rows))):
            return results
        self._shrink(running or [max(rows, key=lambda row: len(row.tokens))])
        for parameter in self.model.parameters(role) if role else ():
            parameter.grad = None
        return self._in_pieces(work, rows, role)

    def _shrink(self, piece: list[Sample]) -> None:
        model, longest = self.model, max((row.tokens for row in piece), key=len)
        if all(row.tokens == longest[: len(row.tokens)] for row in piece):  # One path cannot be split.
            first = (
                ""
                if model.runtime.activation_checkpointing
                else "Set runtime.activation_checkpointing=true. "
            )
            raise UserError(
                f"Out of memory while training on one text of {len(longest)} tokens. {first}"
                "Lower `runtime.max_context`, or use runtime.dtype=bfloat16 or a smaller model. "
                "Then add --resume."
            )
        model.tree_tokens = min(model.tree_tokens, sum(len(row.tokens) for row in piece)) // 2
        release_memory()
        log.warning("Out of memory while training, so `runtime.tree_tokens` is now %d.", model.tree_tokens)

    def _split(self, rows: Sequence[Sample]) -> Fork:
        budget, texts = self.model.tree_tokens, [row.tokens for row in rows]
        longest = max(map(len, texts), default=1)
        if self.model.is_long(longest):
            return split_at_forks(texts, budget)
        if self.model.uses_tree:  # A short prefix is cheaper to compute again than in a pass of its own.
            return Fork([], [*split_by_size(texts, budget)])
        size, paths = max(1, budget // longest), into_paths(texts)
        return Fork([], [[*chain(*paths[start : start + size])] for start in range(0, len(paths), size)])

    def finish(self, role: str) -> float:
        """Average a role's gradient over ranks, clip it, and return its norm before clipping."""
        parameters = self.model.parameters(role)
        self.ranks.average_gradients(parameters)
        return torch.nn.utils.clip_grad_norm_(parameters, self.max_norm, error_if_nonfinite=True).item()
