"""Sampling many completions at once, computing each distinct prefix once."""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, takewhile

import torch
from torch import Tensor

from misstep.backends.architecture import key_bytes
from misstep.backends.completions import Completion
from misstep.backends.grammar import Grammars, forbid
from misstep.backends.hardware import free_gpu_mb, memory_mb, release_memory, runs_out
from misstep.backends.key_store import KeyStore
from misstep.backends.model import Model
from misstep.backends.ngram_speculation import MAX_GUESSES, NgramSpeculator
from misstep.backends.picking import pick
from misstep.backends.prefix_cache import Batch, PrefixCache
from misstep.backends.tree import Tree
from misstep.core.errors import UserError

PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
"""Prompts are read this many tokens at a time. On a GPU a small pass takes as long as a large one."""
PLAIN_ROWS = 16
USUAL_GUESSES = 12
USUAL_REPLY = 64
CACHE_MB, LONG_CACHE_SHARE = 900, 0.25
"""Unless `runtime.cache_mb` is set, the store has this size, or this share of memory for long prompts."""
GPU_CACHE_SHARE = 0.5
"""On a GPU it has this share of what the weights leave free. The training pass gets it back."""
TIDY_SHARE = 0.01
"""Reading this share of the store's tokens takes several times as long as rearranging all their keys."""
log = logging.getLogger(__name__)


class Sampler:
    """The sampler keeps the keys of all that it has read or written, until `reset` or a full store."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._grammars = Grammars(model)
        self.computed_tokens = 0
        self.typical: dict[str | None, list[tuple[list[int], list[int]]]] = {}
        """Guesses start from these prompts and replies, which are typical of each adapter."""
        self._token_bytes = key_bytes(model.base)
        self._capacity, self._long_capacity = (
            min(size * 2**20 // self._token_bytes, 2**20) for size in _cache_sizes(model)
        )
        self._most_completions = (
            sys.maxsize if model.uses_tree else PLAIN_ROWS if model.uses_prefix_cache else 1
        )
        self.reset()

    def reset(self) -> None:
        """Forget every key, and give the memory back. Call it whenever an adapter's weights change."""
        self._tree, self._store = Tree(), KeyStore(self._capacity)
        self._unread: set[int] = set()
        """These nodes have no keys yet, such as those at which completions were paused."""
        room = self._long_capacity * self._token_bytes * self.model.uses_prefix_cache
        self._prefixes = PrefixCache(self.model.base, room)
        self._roots: dict[str | None, int] = {}
        self._speculators: dict[str | None, NgramSpeculator] = {}

    @torch.inference_mode()
    def sample(
        self, adapter: str | None, completions: Sequence[Completion], pauses: Callable[[], bool] = bool
    ) -> None:
        """Write each completion to its end, or until `pauses` returns True and the store has room.

        `pauses` is called after each pass. A paused completion goes on when it is given again.
        """
        for completion in (
            completion for completion in completions if completion.pattern and not completion.matcher
        ):
            completion.matcher = self._grammars.matcher(completion.pattern)
        waiting = sorted(completions, key=lambda completion: completion.prompt)
        write = (
            partial(self._sample_tree, adapter, pauses)
            if self.model.uses_tree
            else partial(self._sample_plain, adapter, pauses)
        )
        self._is_paused = False
        with self.model.using(adapter, sampling=True):
            while not self._is_paused and (
                waiting := [completion for completion in waiting if not completion.done]
            ):
                batch = waiting[: self._most_completions]
                if runs_out(partial(write, batch)):
                    self._shrink(batch)

    def _shrink(self, batch: list[Completion]) -> None:
        """Halve the batch. Completions keep what they have written, and are read again."""
        if len(batch) == 1 and self._long_capacity <= len(batch[0].prompt):
            raise UserError(
                f"Out of memory while sampling one reply to a prompt of {len(batch[0].prompt)} tokens. "
                "Lower `runtime.max_context`, or use runtime.dtype=bfloat16 or a smaller model."
            )
        self._most_completions, self._capacity = max(1, len(batch) // 2), self._capacity // 2
        self._long_capacity //= 2
        self.reset()
        release_memory()
        log.warning(
            "Out of memory while sampling, so `runtime.cache_mb` and the batch are halved from here on."
        )

    def _sample_tree(
        self, adapter: str | None, pauses: Callable[[], bool], completions: list[Completion]
    ) -> None:
        """Write as much as the store has room for."""
        root = self._roots.setdefault(adapter, -1 - len(self._roots))
        is_long = self.model.is_long(max(len(completion.prompt) for completion in completions))
        live = (self._admit_long if is_long else self._admit)(completions, root)
        # Where paused completions lose their keys to others, each pause would have them all read again.
        is_crowded = len(live) < len(completions) or any(
            self._has_lost_keys(completion, root) for completion in live
        )
        first_new = len(self._tree)
        paths = [self._tree.add(completion.prompt + completion.ids, root) for completion in live]
        self._unread.update(range(first_new, len(self._tree)))
        if is_long:
            paths = self._tidy(paths, sum(map(_reply_room, live)))
        tips = [path[-1] for path in paths]
        inner = sorted(set().union(*(self._unread.intersection(path[:-1]) for path in paths)))
        size = PREFILL_TOKENS[self.model.hardware.device.type]
        for start in range(0, len(inner), size):
            self._forward(inner[start : start + size])
        going, speculator = list(zip(live, tips, strict=True)), self._speculator(adapter)
        while going := self._advance(going, speculator):
            if len(self._tree) + len(going) * (1 + USUAL_GUESSES) > self._store.capacity:
                if is_long:
                    self._unread.update(tip for _, tip in going)
                else:
                    self._forget()
                break
            if pauses() and not is_crowded:
                self._is_paused = True
                self._unread.update(tip for _, tip in going)
                break

    def _forget(self) -> None:
        self._tree = Tree()
        self._unread.clear()

    def _admit(self, completions: list[Completion], root: int) -> list[Completion]:
        """Return the completions that fit in the store, which is emptied unless all of them do."""
        admitted = _admissible(completions, self._tree, root, self._store.capacity)
        if admitted < len(completions) and len(self._tree):
            self._forget()
            admitted = _admissible(completions, self._tree, root, self._store.capacity)
        if not admitted:  # One request alone outgrows the store.
            self._store = KeyStore(
                len(completions[0].prompt) + 2 * completions[0].max_tokens + 2 * MAX_GUESSES
            )
        return completions[: max(1, admitted)]

    def _admit_long(self, completions: list[Completion], root: int) -> list[Completion]:
        """Return the completions that fit once `_tidy` has dropped what they do not need."""
        return completions[: max(1, _admissible(completions, Tree(), root, self._long_capacity))]

    def _tidy(self, paths: list[list[int]], reply_room: int) -> list[list[int]]:
        """Move these paths to the front of the store, each in one run, and return their new numbers.

        What was used longest ago thus drifts to the back, and is dropped when the store is full.
        """
        tree, store = self._tree, self._store
        fits = len(tree) + reply_room <= store.capacity
        if fits and store.is_by_head and len(self._unread) < TIDY_SHARE * len(tree):
            return paths
        needed = dict.fromkeys(chain.from_iterable(paths))
        capacity = max(self._long_capacity, len(needed) + reply_room)
        others = [node for node in range(len(tree)) if node not in needed]
        order = [*needed, *others[: capacity - len(needed) - reply_room]]
        numbers = {node: number for number, node in enumerate(order)}
        store.rearrange(order, capacity)
        self._tree = tree.renumbered(order)
        self._unread = {numbers[node] for node in self._unread if node in numbers}
        return [[numbers[node] for node in path] for path in paths]

    def _has_lost_keys(self, completion: Completion, root: int) -> bool:
        return bool(completion.ids) and self._tree.known(completion.prompt, root) < len(completion.prompt)

    def _speculator(self, adapter: str | None) -> NgramSpeculator:
        if adapter not in self._speculators:
            speculator = self._speculators[adapter] = NgramSpeculator()
            for prompt, reply in self.typical.get(adapter, []):
                speculator.read(prompt + reply, len(prompt))
        return self._speculators[adapter]

    def _advance(
        self, going: list[tuple[Completion, int]], speculator: NgramSpeculator
    ) -> list[tuple[Completion, int]]:
        """Run one forward pass, which moves each completion on from its node by a token or more."""
        distinct = {
            tip: completion for completion, tip in sorted(going, key=lambda g: (g[0].prompt, g[0].ids))
        }
        # The more rows there are, the more a wasted one costs beside what a pass saves.
        least_chance = min(0.9, 0.25 + len(distinct) / 40)
        rows: dict[int, int] = {}
        for tip, completion in distinct.items():
            guesses = speculator.guess(completion.prompt + completion.ids, least_chance)[
                : self._store.capacity - len(self._tree)
            ]
            if self.model.is_long(len(completion.prompt)):  # Rows are dear here, and none follows a stop.
                guesses = list(takewhile(lambda token: token not in self.model.chat.stop_ids, guesses))
            for node in [tip, *self._tree.add(guesses, tip)]:
                rows.setdefault(node, len(rows))
        logits = self.model.logits(self._forward(list(rows)))
        waiting = []
        while going:
            self._extend([completion for completion, _ in going], logits, [rows[tip] for _, tip in going])
            for completion in {(tip, completion.ids[-1]): completion for completion, tip in going}.values():
                speculator.learn(completion.recent)
            moved = [
                (completion, self._tree.add(completion.ids[-1:], tip)[0])
                for completion, tip in going
                if not completion.done
            ]
            going = [(completion, tip) for completion, tip in moved if tip in rows]
            waiting += [(completion, tip) for completion, tip in moved if tip not in rows]
        return waiting

    def _forward(self, nodes: list[int]) -> Tensor:
        self.computed_tokens += len(nodes)
        self._unread.difference_update(nodes)
        return self.model.hidden_of(nodes, self._tree, self._store)

    def _sample_plain(
        self, adapter: str | None, after_pass: Callable[[], object], completions: list[Completion]
    ) -> None:
        states, computed = self._prefixes.read(adapter, [each.prompt + each.ids for each in completions])
        self.computed_tokens += computed
        batch = Batch(self.model.base, states)
        while completions:
            self._extend(completions, batch.logits, list(range(len(completions))))
            after_pass()
            rows = [row for row, completion in enumerate(completions) if not completion.done]
            if completions := [completions[row] for row in rows]:
                batch.advance(rows, [completion.ids[-1] for completion in completions])
                self.computed_tokens += len(rows)

    def _extend(self, completions: list[Completion], logits: Tensor, rows: list[int]) -> None:
        """Give each completion one more token, from its row of `logits`."""
        for row, matcher in {
            row: completion.matcher
            for row, completion in zip(rows, completions, strict=True)
            if completion.matcher
        }.items():
            forbid(logits[row], matcher)
        for temperature in {completion.temperature for completion in completions}:
            members = [i for i, completion in enumerate(completions) if completion.temperature == temperature]
            draws = [completions[i].draws.random() for i in members] if temperature else []
            picks = pick(logits, [rows[i] for i in members], temperature, draws)
            for i, (token, logprob) in zip(members, picks, strict=True):
                completions[i].append(token, logprob, self.model.chat)


def _cache_sizes(model: Model) -> tuple[int, int]:
    """Return the store's megabytes, and what it may grow to for long prompts."""
    if size := model.runtime.cache_mb:
        return size, size
    if model.hardware.device.type == "cuda":
        size = int(GPU_CACHE_SHARE * free_gpu_mb(model.hardware.device))
        return size, size
    return CACHE_MB, max(CACHE_MB, int(LONG_CACHE_SHARE * memory_mb()))


def _admissible(completions: list[Completion], tree: Tree, root: int, capacity: int) -> int:
    """Count the completions that fit beside `tree`, each with room for a usual reply."""
    room, new = capacity - len(tree), Tree()
    for count, completion in enumerate(completions):
        tokens = completion.prompt + completion.ids
        room -= len(tokens) - max(tree.known(tokens, root), new.known(tokens)) + _reply_room(completion)
        if room < 0:
            return count
        new.add(tokens)
    return len(completions)


def _reply_room(completion: Completion) -> int:
    return max(min(completion.max_tokens, USUAL_REPLY), completion.max_tokens // 4) + 1
