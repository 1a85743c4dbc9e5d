"""One model for callers that come and go. A batch takes in new requests, and lets finished ones go.

A pass costs nearly as much for one reply as for several. So the last few replies of a batch are not written
alone: they wait for their role's next turn.
"""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from misstep.backends.completions import Completion
from misstep.backends.grammar import check_pattern
from misstep.backends.local import LocalPolicy
from misstep.backends.model import Model
from misstep.backends.sampler import Sampler
from misstep.bundle import read_manifest
from misstep.config.schema import Config
from misstep.core.errors import describe
from misstep.types.episode import Prompt, Turn
from misstep.types.protocols import Request, Unavailable

PATIENCE_SECONDS = 3.0
"""After this long without a turn, a request's role goes next, however few are waiting for it."""
LEAST_SECONDS = 0.5
"""A turn lasts this long, so that a role that was given one for its wait gets something done."""
STAYING = 3
"""The role that is running keeps its turn until another has this many times its requests."""


@dataclass(eq=False)
class _Waiter:
    policy: LocalPolicy
    request: Request
    completion: Completion
    turn: Future[Turn] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)


class Batcher:
    """The model runs on a thread of its own, so event loops stay free, and any number may share it."""

    def __init__(self, config: Config, adapters: Mapping[str, Path]) -> None:
        """Load the model, and each role's adapter from its folder in `adapters`."""
        # It loads there too. Once two threads have used OpenMP, its workers sleep between operations,
        # which halves the speed.
        self._thread = ThreadPoolExecutor(1)
        self._sampler = self._thread.submit(_loaded, config, adapters).result()
        self.policies = {role: _Batched(LocalPolicy(self._sampler, role), self) for role in adapters}
        self.passes = self.rows = 0
        self._adapter: str | None = None
        self._waiting: list[_Waiter] = []
        self._lock = threading.Lock()
        self._is_running, self._began = False, 0.0

    def submit(self, policy: LocalPolicy, request: Request) -> Future[Turn]:
        if isinstance(request.pattern, dict):  # It is a client's, and must not fail the others in its batch.
            check_pattern(request.pattern)
        waiter = _Waiter(policy, request, policy.completion(request))
        with self._lock:
            self._waiting.append(waiter)
            if not self._is_running:
                self._is_running = True
                self._thread.submit(self._work)
        return waiter.turn

    def _work(self) -> None:
        while batch := self._next_batch():
            try:
                self._sampler.sample(
                    self._adapter, [waiter.completion for waiter in batch], partial(self._pauses, batch)
                )
                _deliver(batch)
            except Exception as error:
                self._sampler.reset()
                for waiter in batch:
                    with suppress(InvalidStateError):
                        waiter.turn.set_exception(Unavailable(f"the model failed ({describe(error)})"))

    def _next_batch(self) -> list[_Waiter]:
        with self._lock:
            live = self._live()
            self._is_running = bool(live)
            if (chosen := self._chosen(live) if live else None) != self._adapter:
                for waiter in live:
                    waiter.since = (
                        time.monotonic() if waiter.policy.adapter == self._adapter else waiter.since
                    )
                self._adapter, self._began = chosen, time.monotonic()
            batch = [waiter for waiter in live if waiter.policy.adapter == self._adapter]
        return batch

    def _pauses(self, batch: list[_Waiter]) -> bool:
        """Deliver finished replies after a pass, and return whether the batch should be formed again."""
        going = [waiter for waiter in batch if not waiter.turn.done()]
        self.passes, self.rows = self.passes + 1, self.rows + len(going)
        _deliver(going)
        if gone := [waiter for waiter in batch if waiter.turn.cancelled()]:
            for waiter in gone:  # This ends it even in a batch that cannot pause.
                waiter.completion.max_tokens = 0
            return True
        with self._lock:
            live = self._live()
        joining = sum(waiter.policy.adapter == self._adapter and waiter not in batch for waiter in live)
        return bool(live) and (4 * joining >= len(going) or self._chosen(live) != self._adapter)

    def _live(self) -> list[_Waiter]:
        self._waiting = [waiter for waiter in self._waiting if not waiter.turn.done()]
        return list(self._waiting)

    def _chosen(self, live: list[_Waiter]) -> str | None:
        if time.monotonic() - self._began < LEAST_SECONDS and any(
            waiter.policy.adapter == self._adapter for waiter in live
        ):
            return self._adapter
        others = [waiter for waiter in live if waiter.policy.adapter != self._adapter]
        if others and time.monotonic() - min(waiter.since for waiter in others) > PATIENCE_SECONDS:
            return min(others, key=lambda waiter: waiter.since).policy.adapter
        counts = Counter(waiter.policy.adapter for waiter in live)
        return max(counts, key=lambda adapter: counts[adapter] * (STAYING if adapter == self._adapter else 1))


def _loaded(config: Config, adapters: Mapping[str, Path]) -> Sampler:
    model = Model(config.model, config.revision, config.runtime)
    for role, folder in adapters.items():
        model.check_same(read_manifest(folder.parent).base_weights, folder.parent)
        model.load_adapter(role, folder)
    return Sampler(model)


def _deliver(batch: list[_Waiter]) -> None:
    for waiter in batch:
        if waiter.request.on_text and not waiter.turn.done():
            waiter.request.on_text(waiter.policy.sampler.model.chat.decode(waiter.completion.ids))
        if waiter.completion.done and not waiter.turn.done():
            with suppress(InvalidStateError):  # Its caller has just gone.
                waiter.turn.set_result(waiter.policy.turn(waiter.request, waiter.completion))


@dataclass(frozen=True)
class _Batched:
    policy: LocalPolicy
    batcher: Batcher

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        turns = (asyncio.wrap_future(self.batcher.submit(self.policy, request)) for request in requests)
        return list(await asyncio.gather(*turns))

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        return self.policy.fits(prompt, max_tokens)

    def length(self, prompt: Prompt) -> int:
        return self.policy.length(prompt)
