"""Faults on demand, around any environment."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from misstep.config.schema import Faults
from misstep.core.keys import keyed_random
from misstep.types.episode import Fault, Observation
from misstep.types.messages import Status
from misstep.types.protocols import Environment, Invocation

REFUSALS = {
    Fault.RATE_LIMIT: "too many requests",
    Fault.TRANSIENT: "service unavailable",
    Fault.LASTING: "this tool has been switched off",
}
STILL_LIMITED = 0.5
"""This is the chance that a rate limit also refuses the tool's next call."""


class Faulty:
    """A fault depends on the key, the tool and its calls so far, so that unlike plans meet like faults."""

    def __init__(
        self,
        env: Environment,
        rates: Faults,
        key: str,
        fresh: Callable[[], AbstractAsyncContextManager[Environment]] | None,
    ) -> None:
        """Wrap `env`. `fresh` opens it as it was at the start, for stale results, if that can be done."""
        self.tools, self.messages = env.tools, env.messages
        self._env, self._rates, self._key, self._fresh = env, rates.model_dump(), key, fresh
        self._calls: Counter[str] = Counter()

    async def begin_attempt(self) -> None:
        await self._env.begin_attempt()

    async def run(self, calls: Sequence[Invocation]) -> list[Observation]:
        faults = [self._next_fault(name) for name, _ in calls]
        refused = [self._refusal(name, fault) for (name, _), fault in zip(calls, faults, strict=True)]
        real = iter(await self._env.run([call for call, no in zip(calls, refused, strict=True) if not no]))
        return [
            refusal or await self._spoiled(call, next(real), fault)
            for call, fault, refusal in zip(calls, faults, refused, strict=True)
        ]

    def copy(self) -> AbstractAsyncContextManager[Environment]:
        """Copy the environment without faults, or a search would foresee them."""
        return self._env.copy()

    def _next_fault(self, tool: str) -> Fault | None:
        count = self._calls[tool]
        self._calls[tool] += 1
        if keyed_random(self._key, tool).random() < self._rates[Fault.LASTING]:
            return Fault.LASTING
        limited = count and self._drawn(tool, count - 1) is Fault.RATE_LIMIT
        if limited and keyed_random(self._key, tool, count, "again").random() < STILL_LIMITED:
            return Fault.RATE_LIMIT
        return self._drawn(tool, count)

    def _drawn(self, tool: str, count: int) -> Fault | None:
        draw = keyed_random(self._key, tool, count).random()
        for fault in Fault:
            if fault is not Fault.LASTING and (draw := draw - self._rates[fault]) < 0:
                return fault
        return None

    def _refusal(self, tool: str, fault: Fault | None) -> Observation | None:
        """Return what the agent sees in place of a call that is never made."""
        if fault is Fault.TIMEOUT and self.tools[tool].repeatable:
            return Observation.timed_out(repeatable=True).model_copy(update={"fault": fault})
        if fault and fault in REFUSALS:
            return Observation(status=Status.ERROR, error=REFUSALS[fault], fault=fault)
        return None

    async def _spoiled(self, call: Invocation, seen: Observation, fault: Fault | None) -> Observation:
        if fault is Fault.TIMEOUT:  # It took effect, which is the case that punishes doing it again.
            return Observation.timed_out(repeatable=False).model_copy(
                update={"fault": fault, "done": seen.done}
            )
        if not fault or not seen.ok or not self.tools[call[0]].read_only:
            return seen
        if fault is Fault.EMPTY:
            result = type(seen.result)() if isinstance(seen.result, list | dict | None) else ""
        elif not self._fresh:
            return seen
        else:
            async with self._fresh() as old:
                [before] = await old.run([call])
            result = before.result if before.ok else seen.result
        return seen if result == seen.result else Observation(result=result, fault=fault, done=seen.done)
