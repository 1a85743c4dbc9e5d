"""The weighted set of rewards that a config asks for."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from misstep import plugins
from misstep.config.schema import Reward
from misstep.core.errors import UserError, describe, suggest
from misstep.envs.worker import on_shared_loop
from misstep.rewards.builtin import BUILT_IN, NOT_DERIVABLE, STEPS
from misstep.types.cost import current_cost
from misstep.types.episode import CRITIC, PLANNER, Attempt, Episode, Score


@dataclass(frozen=True)
class Part:
    role: str
    weight: float
    function: Callable[[Episode, Attempt], Any]


class Rubric:
    def __init__(self, rewards: Mapping[str, Reward]) -> None:
        self.parts = {name: Part(*entry) for name, entry in BUILT_IN.items()}
        for name, reward in rewards.items():
            key = f"rewards.{name}"
            if name in BUILT_IN and reward.function:
                raise UserError(
                    f"`{key}` is built in, so it takes only a weight. Give your reward another name."
                )
            if reward.function:
                function = plugins.load(reward.function, f"{key}.function")
                self.parts[name] = Part(reward.role, reward.weight, function)
            elif name in BUILT_IN:
                self.parts[name] = Part(BUILT_IN[name][0], reward.weight, BUILT_IN[name][2])
            else:
                hint = suggest(name, BUILT_IN) or " For your own, add `function: path.py:name`."
                raise UserError(f"`{key}` is not a built-in reward.{hint}")

    async def score(self, episode: Episode) -> None:
        """Fill in each attempt's rewards. If a reward breaks, the episode is left out instead."""
        current_cost.set(episode.cost)
        for attempt in episode.attempts:
            attempt.rewards = {}
            if attempt.success is None:
                continue
            roles = [PLANNER, CRITIC] if episode.reflection_on(attempt) else [PLANNER]
            for name, part in self.parts.items():
                if part.role not in roles:
                    continue
                try:
                    value = part.function(episode, attempt)
                    value = await on_shared_loop(value) if inspect.isawaitable(value) else value
                    if value is not NOT_DERIVABLE:
                        attempt.rewards.setdefault(part.role, {})[name] = _as_score(value)
                except Exception as error:
                    episode.excluded = f"reward `{name}`: {describe(error)}"
                    return

    def total(self, scores: Mapping[str, Score]) -> float:
        """Return the weighted sum of the scores, without the step scores.

        Summed into the return, those would pay for long plans instead of right ones.
        """
        return sum(self.parts[name].weight * s.score for name, s in scores.items() if name != STEPS)


def _as_score(value: Any) -> Score:
    number, explanation = value if isinstance(value, tuple) else (value, "")
    if not hasattr(number, "__float__") or not math.isfinite(number):
        raise ValueError(f"returned {number!r}, which is not a number")
    return Score(float(number), str(explanation))
