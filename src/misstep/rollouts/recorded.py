"""An environment for resuming: calls that an episode has already made are answered from its record."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from misstep.core.episode import Episode, Observation, Status
from misstep.core.keys import digest
from misstep.core.protocols import Environment, Invocation

REFUSED = Observation(status=Status.ERROR)


class Recorded:
    def __init__(self, env: Environment, episode: Episode) -> None:
        self.tools, self.earlier = env.tools, env.earlier
        self._env = env
        # Only a step's last try is on record. Any before it failed.
        self._tries = [(s, seen) for s in episode.steps for seen in [*[REFUSED] * (s.tries - 1), s]]
        self._begun = len(episode.attempts)
        self._attempt = -1

    async def begin_attempt(self) -> None:
        self._attempt += 1
        if self._attempt >= self._begun:
            await self._env.begin_attempt()

    async def run(self, calls: Sequence[Invocation]) -> list[Observation]:
        # A batch is recorded whole or not at all.
        recorded = [self._take(call) for call in calls]
        return [seen for seen in recorded if seen] or await self._env.run(calls)

    def copy(self) -> AbstractAsyncContextManager[Environment]:
        return self._env.copy()

    def _take(self, call: Invocation) -> Observation | None:
        for index, (step, _) in enumerate(self._tries):
            if step.attempt == self._attempt and digest(step.tool, step.arguments) == digest(*call):
                return self._tries.pop(index)[1]
        return None
