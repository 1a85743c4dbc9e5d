"""Running one episode. Training, evaluation and `misstep run` all come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from misstep.core.cost import current_cost
from misstep.core.episode import Episode, Observation, Stop
from misstep.core.keys import digest
from misstep.core.prompts import AgentSettings
from misstep.core.protocols import Environment, Invocation, Paused, Policy, Unavailable, Watcher
from misstep.rollouts.agent import Agent, Halt
from misstep.rollouts.job import Job
from misstep.rollouts.strategies import CONTROLS, find_strategy


@dataclass(frozen=True)
class Loop:
    strategy: str
    settings: AgentSettings

    async def run(
        self, job: Job, env: Environment, policies: Mapping[str, Policy], watcher: Watcher | None = None
    ) -> Episode:
        agent, strategy = Agent(job, env, policies, self.settings, watcher), job.strategy or self.strategy
        episode = agent.episode
        current_cost.set(episode.cost)
        try:
            episode.stop = await (CONTROLS.get(strategy) or find_strategy(strategy)).run(agent)
            episode.reason = episode.reflections[-1].advice if episode.reflections else ""
        except Halt as halt:
            episode.stop, episode.reason = halt.stop, str(halt)
        except Paused as pause:
            episode.stop, episode.reason = Stop.PAUSED, str(pause)
        except Unavailable as error:
            episode.stop, episode.excluded = Stop.BROKEN, str(error)
        episode.task, episode.strategy = job.task, strategy
        return episode

    async def resume(self, episode: Episode, env: Environment, policies: Mapping[str, Policy]) -> Episode:
        """Go on from a paused episode. Its turns and its steps are read from the record, not made again."""
        return await self.run(Job.after(episode), _Recorded(env, episode), policies)


class _Recorded:
    """Answers the calls that an episode has already made from its record, and passes the rest on."""

    def __init__(self, env: Environment, episode: Episode) -> None:
        self.tools, self.earlier = env.tools, env.earlier
        self._env = env
        self._steps = list(episode.steps)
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

    def _take(self, call: Invocation) -> Observation | None:
        for index, step in enumerate(self._steps):
            if step.attempt == self._attempt and digest(step.tool, step.arguments) == digest(*call):
                return self._steps.pop(index)
        return None
