"""Sampling many completions at once, computing each distinct prefix once."""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from misstep.backends.attention import KeyStore
from misstep.backends.drafts import Draft
from misstep.backends.grammar import Grammars, forbid
from misstep.backends.guesser import MAX_GUESSES, Guesser
from misstep.backends.hardware import release_memory, runs_out
from misstep.backends.model import Model
from misstep.backends.picking import pick
from misstep.backends.tree import Tree
from misstep.backends.trials import head_shape
from misstep.core.errors import UserError

PREFILL_TOKENS = 512
PLAIN_ROWS = 16
QUOTED_TOKENS = 128
USUAL_REPLY = 64
log = logging.getLogger(__name__)


class Sampler:
    """Keeps the keys of all that it has read or written, until `reset` or until its store is full."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._grammars = Grammars(model)
        self.computed_tokens = 0
        self.typical: dict[str | None, list[tuple[list[int], list[int]]]] = {}
        """By adapter, prompts with replies like those that it writes. Guesses start from them."""
        heads, width = head_shape(model.base.config)
        token_bytes = 2 * model.base.config.num_hidden_layers * heads * width * model.hardware.dtype.itemsize
        self._capacity = min(model.runtime.cache_mb * 2**20 // token_bytes, 2**20)
        self._most_drafts = sys.maxsize if model.uses_tree else PLAIN_ROWS
        self.reset()

    def reset(self) -> None:
        """Forget every key, and give the memory back. Needed whenever an adapter's weights change."""
        self._tree, self._store = Tree(), KeyStore(self._capacity)
        self._unread: set[int] = set()
        """Nodes with no keys yet, at which drafts were paused."""
        self._roots: dict[str | None, int] = {}
        self._guessers: dict[str | None, Guesser] = {}

    @torch.inference_mode()
    def sample(self, adapter: str | None, drafts: Sequence[Draft], pauses: Callable[[], bool] = bool) -> None:
        """`pauses` is asked after each pass, and heeded if the store has room. Paused drafts can return."""
        for draft in (draft for draft in drafts if draft.pattern and not draft.matcher):
            draft.matcher = self._grammars.matcher(draft.pattern)
        waiting = sorted(drafts, key=lambda draft: draft.prompt)
        write = partial(self._sample_tree, adapter, pauses) if self.model.uses_tree else self._sample_plain
        self._is_paused = False
        with self.model.using(adapter, sampling=True):
            while not self._is_paused and (waiting := [draft for draft in waiting if not draft.done]):
                batch = waiting[: self._most_drafts]
                if runs_out(partial(write, batch)):
                    self._shrink(batch)

    def _shrink(self, batch: list[Draft]) -> None:
        """The drafts keep what they have written, and are read again in smaller batches."""
        if len(batch) == 1 and self._capacity <= len(batch[0].prompt):
            raise UserError(
                f"Out of memory while sampling one reply to a prompt of {len(batch[0].prompt)} tokens. "
                "Lower `runtime.max_context`, or use runtime.dtype=bfloat16 or a smaller model."
            )
        self._most_drafts, self._capacity = max(1, len(batch) // 2), self._capacity // 2
        self.reset()
        release_memory()
        log.warning(
            "Out of memory while sampling, so `runtime.cache_mb` and the batch are halved from here on."
        )

    def _sample_tree(self, adapter: str | None, pauses: Callable[[], bool], drafts: list[Draft]) -> None:
        """Write as much as the store has room for."""
        root = self._roots.setdefault(adapter, -1 - len(self._roots))
        admitted = self._admissible(drafts, root)
        if admitted < len(drafts) and len(self._tree):
            self._tree = Tree()
            admitted = self._admissible(drafts, root)
        if not admitted:  # One request alone outgrows the store.
            self._store = KeyStore(len(drafts[0].prompt) + 2 * drafts[0].max_tokens + 2 * MAX_GUESSES)
            admitted = 1
        live, first_new = drafts[:admitted], len(self._tree)
        # Where paused drafts lose their keys to others, each pause would have them all read again.
        is_crowded = admitted < len(drafts) or any(self._has_lost_keys(draft, root) for draft in live)
        paths = [self._tree.add(draft.prompt + draft.ids, root) for draft in live]
        tips = [path[-1] for path in paths]
        new = set(self._tree.parents[first_new:]).intersection(range(first_new, len(self._tree)))
        inner = sorted(new.union(*(self._unread.intersection(path[:-1]) for path in paths if self._unread)))
        for start in range(0, len(inner), PREFILL_TOKENS):
            self._forward(inner[start : start + PREFILL_TOKENS])
        going, guesser = list(zip(live, tips, strict=True)), self._guesser(adapter)
        for draft in {
            tip: d for d, tip in going if not d.ids
        }.values():  # Replies often quote the prompt's end.
            guesser.read(draft.prompt, len(draft.prompt) - QUOTED_TOKENS)
        while going := self._advance(going, guesser):
            if len(self._tree) + len(going) * (1 + MAX_GUESSES) > self._store.capacity:
                self._tree = Tree()
                break
            if pauses() and not is_crowded:
                self._is_paused = True
                self._unread.update(tip for _, tip in going)
                break

    def _has_lost_keys(self, draft: Draft, root: int) -> bool:
        return bool(draft.ids) and self._tree.known(draft.prompt, root) < len(draft.prompt)

    def _guesser(self, adapter: str | None) -> Guesser:
        if adapter not in self._guessers:
            guesser = self._guessers[adapter] = Guesser()
            for prompt, reply in self.typical.get(adapter, []):
                guesser.read(prompt + reply, len(prompt))
        return self._guessers[adapter]

    def _advance(self, going: list[tuple[Draft, int]], guesser: Guesser) -> list[tuple[Draft, int]]:
        """One forward pass, which moves each draft on from its node by a token or more."""
        distinct = {tip: draft for draft, tip in sorted(going, key=lambda g: (g[0].prompt, g[0].ids))}
        # The more rows there are, the more a wasted one costs beside what a pass saves.
        least_chance = min(0.9, 0.25 + len(distinct) / 40)
        rows: dict[int, int] = {}
        for tip, draft in distinct.items():
            guesses = guesser.guess(draft.recent, least_chance)[: self._store.capacity - len(self._tree)]
            for node in [tip, *self._tree.add(guesses, tip)]:
                rows.setdefault(node, len(rows))
        logits = self.model.logits(self._forward(list(rows)))
        waiting = []
        while going:
            self._extend([draft for draft, _ in going], logits, [rows[tip] for _, tip in going])
            for draft in {(tip, draft.ids[-1]): draft for draft, tip in going}.values():
                guesser.learn(draft.recent)
            moved = [(d, self._tree.add(d.ids[-1:], tip)[0]) for d, tip in going if not d.done]
            going = [(draft, tip) for draft, tip in moved if tip in rows]
            waiting += [(draft, tip) for draft, tip in moved if tip not in rows]
        return waiting

    def _admissible(self, drafts: list[Draft], root: int) -> int:
        """How many of the drafts fit, with room for a usual reply. If it runs out, all are read again."""
        room, new = self._store.capacity - len(self._tree), Tree()
        for count, draft in enumerate(drafts):
            tokens = draft.prompt + draft.ids
            unread = len(tokens) - max(self._tree.known(tokens, root), new.known(tokens))
            room -= unread + max(min(draft.max_tokens, USUAL_REPLY), draft.max_tokens // 4) + 1
            if room < 0:
                return count
            new.add(tokens)
        return len(drafts)

    def _forward(self, nodes: list[int]) -> Tensor:
        self.computed_tokens += len(nodes)
        self._unread.difference_update(nodes)
        return self.model.hidden_of(nodes, self._tree, self._store)

    def _sample_plain(self, drafts: list[Draft]) -> None:
        device, texts = self.model.hardware.device, [draft.prompt + draft.ids for draft in drafts]
        width = max(map(len, texts))
        ids = torch.tensor([[0] * (width - len(text)) + text for text in texts], device=device)
        mask = torch.tensor([[0] * (width - len(text)) + [1] * len(text) for text in texts], device=device)
        cache = None
        while live := [row for row, draft in enumerate(drafts) if not draft.done]:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            output = self.model.base(
                ids,
                attention_mask=mask,
                position_ids=positions,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            self.computed_tokens += ids.numel()
            self._extend([drafts[row] for row in live], output.logits[:, -1].float(), live)
            cache, ids = output.cache, torch.tensor([draft.ids[-1:] for draft in drafts], device=device)
            mask = torch.cat([mask, torch.ones_like(ids)], dim=1)

    def _extend(self, drafts: list[Draft], logits: Tensor, rows: list[int]) -> None:
        """Give each draft one more token, from its row of `logits`."""
        for row, matcher in {
            row: d.matcher for row, d in zip(rows, drafts, strict=True) if d.matcher
        }.items():
            forbid(logits[row], matcher)
        for temperature in {draft.temperature for draft in drafts}:
            members = [i for i, draft in enumerate(drafts) if draft.temperature == temperature]
            draws = [drafts[i].draws.random() for i in members] if temperature else []
            picks = pick(logits, [rows[i] for i in members], temperature, draws)
            for i, (token, logprob) in zip(members, picks, strict=True):
                drafts[i].append(token, logprob, self.model.chat)
