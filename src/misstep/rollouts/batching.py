"""Running episodes concurrently, with their model calls batched."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from misstep.agents.spec import RolloutSpec
from misstep.types.episode import Episode, Prompt, Turn
from misstep.types.protocols import Policy, Request, Unavailable

Play = Callable[[RolloutSpec, Mapping[str, Policy]], Awaitable[Episode]]


async def collect(
    specs: Sequence[RolloutSpec],
    play: Play,
    policies: Mapping[str, Policy],
    concurrency: int,
    on_done: Callable[[], None] = lambda: None,
) -> list[Episode]:
    """Play one episode for each spec, and return them in order."""
    waiting = iter(enumerate(specs))
    episodes: dict[int, Episode] = {}
    barrier = _Barrier(running=min(concurrency, len(specs)))
    # An endpoint batches for itself, and one call's failure there must not cost the other episodes theirs.
    batched = {
        role: _Batched(policy, barrier) if getattr(policy, "is_batched", True) else policy
        for role, policy in policies.items()
    }

    async def lane() -> None:
        for index, spec in waiting:
            episodes[index] = await play(spec, batched)
            on_done()
        barrier.running -= 1
        await barrier.release()

    lanes = [asyncio.create_task(lane()) for _ in range(barrier.running)]
    try:
        await asyncio.gather(*lanes)
    finally:  # After an error the other episodes must still close their environments.
        for task in lanes:
            task.cancel()
        await asyncio.gather(*lanes, return_exceptions=True)
    return [episodes[index] for index in range(len(specs))]


@dataclass
class _Waiter:
    policy: Policy
    requests: Sequence[Request]
    turns: asyncio.Future[list[Turn]]


class _Barrier:
    """A barrier that sends a batch only when every running episode waits for a model.

    A batch's make-up then never depends on how long tools took, so the arithmetic is repeatable.
    """

    def __init__(self, running: int) -> None:
        self.running = running
        self.waiters: list[_Waiter] = []

    async def release(self) -> None:
        if len(self.waiters) < self.running:
            return
        waiters = sorted(self.waiters, key=lambda waiter: (waiter.requests[0].role, waiter.requests[0].key))
        self.waiters = []
        for policy in {id(waiter.policy): waiter.policy for waiter in waiters}.values():
            batch = [waiter for waiter in waiters if waiter.policy is policy]
            try:
                turns = iter(await policy.complete([r for waiter in batch for r in waiter.requests]))
            except Unavailable as error:
                for waiter in batch:
                    waiter.turns.set_exception(error)
            else:
                for waiter in batch:
                    waiter.turns.set_result([next(turns) for _ in waiter.requests])


@dataclass
class _Batched:
    policy: Policy
    barrier: _Barrier

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        waiter = _Waiter(self.policy, requests, asyncio.get_running_loop().create_future())
        self.barrier.waiters.append(waiter)
        await self.barrier.release()
        return await waiter.turns

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        return self.policy.fits(prompt, max_tokens)

    def length(self, prompt: Prompt) -> int:
        return self.policy.length(prompt)
