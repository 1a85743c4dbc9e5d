"""One model for callers that come and go. Whatever has gathered while it was busy is its next batch."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from misstep.core.episode import Messages, Turn
from misstep.core.errors import describe
from misstep.core.protocols import Policy, Request, Unavailable

IDLE_SECONDS = 5.0


@dataclass
class _Waiter:
    policy: Policy
    request: Request
    turn: Future[Turn]


class Batcher:
    """The model runs on a thread of its own, so event loops stay free, and any number may share it."""

    def __init__(self) -> None:
        self.batches = self.requests = 0
        self._waiting: list[_Waiter] = []
        self._changed = threading.Condition()
        self._is_running = False

    def submit(self, policy: Policy, request: Request) -> Future[Turn]:
        with self._changed:
            self._waiting.append(waiter := _Waiter(policy, request, Future()))
            self._changed.notify()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._work, daemon=True).start()
        return waiter.turn

    def _work(self) -> None:
        while batch := self._next_batch():
            self.batches, self.requests = self.batches + 1, self.requests + len(batch)
            requests = [replace(own.request, enough=partial(_is_enough, own)) for own in batch]
            try:
                turns: Sequence[Turn | Exception] = asyncio.run(batch[0].policy.complete(requests))
            except Exception as error:
                turns = [Unavailable(f"the model failed ({describe(error)})")] * len(batch)
            for own, turn in zip(batch, turns, strict=True):
                with suppress(InvalidStateError):  # Its caller has gone.
                    if isinstance(turn, Turn):
                        own.turn.set_result(turn)
                    else:
                        own.turn.set_exception(turn)

    def _next_batch(self) -> list[_Waiter]:
        """All that wait for the same role as the one who has waited longest."""
        with self._changed:
            self._changed.wait_for(lambda: any(not own.turn.done() for own in self._waiting), IDLE_SECONDS)
            live = [own for own in self._waiting if not own.turn.done()]
            self._waiting = [own for own in live if own.policy is not live[0].policy]
            self._is_running = bool(live)  # An idle thread ends, so that it does not keep the model alive.
            return [own for own in live if own.policy is live[0].policy]


def _is_enough(waiter: _Waiter, text: str) -> bool:
    return waiter.turn.cancelled() or bool(waiter.request.enough and waiter.request.enough(text))


@dataclass(frozen=True)
class Batched:
    policy: Policy
    batcher: Batcher

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        turns = (asyncio.wrap_future(self.batcher.submit(self.policy, request)) for request in requests)
        return list(await asyncio.gather(*turns))

    def fits(self, prompt: Messages, max_tokens: int) -> bool:
        return self.policy.fits(prompt, max_tokens)

    def length(self, prompt: Messages) -> int:
        return self.policy.length(prompt)
