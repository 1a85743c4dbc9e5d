"""The judge's opinion of a run's test episodes, beside the checker's."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from misstep.rewards.judge import Judge
from misstep.rollouts.rates import share
from misstep.types.episode import Episode, Step, answer_in


def second_opinion(judge: Judge, episodes: Sequence[Episode]) -> dict[str, Any]:
    """Return how often the judge agrees with the checker, and prefers the end to the first attempt."""
    kept = [episode for episode in episodes if episode.is_measured and episode.attempts]
    revised = [e for e in kept if len(e.attempts) > 1 or e.answer != _first(e)[1]]

    async def ask() -> list[list[Any]]:
        asked = (
            [partial(_agrees, judge, e) for e in kept if not e.judged],
            [partial(_prefers, judge, e) for e in revised],
        )
        return [await asyncio.gather(*(one() for one in batch), return_exceptions=True) for batch in asked]

    answers = asyncio.run(ask())
    agreed, preferred = ([one for one in batch if not isinstance(one, BaseException)] for batch in answers)
    errors = [str(one) for batch in answers for one in batch if isinstance(one, BaseException)]
    return {
        "agreement": share(agreed),
        "n": len(agreed),
        "prefers": {
            name: Counter(preferred)[name] for name in ("reflection", "first_attempt", "tie", "order")
        },
        "unanswered": len(errors),
        "error": errors[0] if errors else None,
    }


async def _agrees(judge: Judge, episode: Episode) -> bool:
    return await judge.is_solved(episode.task, episode.steps, episode.answer) == episode.success


async def _prefers(judge: Judge, episode: Episode) -> str:
    """Return whether the judge prefers the episode's end or its first attempt.

    Judges favour a position, so a choice counts only if it survives a swap. Otherwise it is `order`.
    """
    on, off = (episode.steps, episode.answer), _first(episode)
    choices = (await judge.compare(episode.task, on, off), await judge.compare(episode.task, off, on))
    agreed = {("first", "second"): "reflection", ("second", "first"): "first_attempt", ("tie", "tie"): "tie"}
    return agreed.get(choices, "order")


def _first(episode: Episode) -> tuple[list[Step], Any]:
    steps = episode.steps_of(episode.attempts[0])
    return steps, answer_in(steps)
