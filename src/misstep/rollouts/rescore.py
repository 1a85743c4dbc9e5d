"""Scoring stored episodes again."""

import asyncio
from collections.abc import Sequence

from misstep.agents.spec import RolloutSpec
from misstep.config.schema import Config
from misstep.rewards.rubric import Rubric
from misstep.rollouts.isolation import note_sharing
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import Episode, Stop
from misstep.types.tools import Tool


def rescore(episodes: Sequence[Episode], config: Config, replay: bool) -> list[Episode]:
    """Return the episodes with their rewards computed again.

    With `replay`, the stored turns are also run on fresh environments and graded again. Otherwise the
    stored grades stand.
    """
    if not replay:
        return asyncio.run(_score(episodes, Rubric(config.rewards)))
    specs = [RolloutSpec.after(episode) for episode in episodes]
    runner = RolloutRunner(config)
    # Which tools are routine was learnt from the run's solutions, and a replay reads no tasks.
    routine = {step.tool for episode in episodes for step in episode.steps if step.routine}
    runner.environments.studied = {name: Tool(name=name, routine=True) for name in routine}
    asyncio.run(note_sharing(runner, [episode.task for episode in episodes]))
    replayed = runner.run(specs, {})
    for old, new in zip(episodes, replayed, strict=True) if runner.loop.strategy.searches else ():
        new.cost = old.cost  # The search is not on record, but it was paid for.
    # An episode that broke off has no ending to replay.
    return [old if old.stop is Stop.BROKEN else new for old, new in zip(episodes, replayed, strict=True)]


async def _score(episodes: Sequence[Episode], rubric: Rubric) -> list[Episode]:
    copies = [episode.model_copy(deep=True) for episode in episodes]
    for episode in copies:
        if episode.excluded.startswith("reward "):
            episode.excluded = ""
        await rubric.score(episode)
    return copies
