"""Controls: what the trained pair must beat before reflection can be said to have helped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from misstep.agents.spec import RolloutSpec
from misstep.agents.strategies import Strategy
from misstep.config.schema import Config
from misstep.core.keys import keyed_random
from misstep.types.episode import CRITIC, PLANNER, Episode, Prompt, Turn
from misstep.types.protocols import Policy, Request
from misstep.types.reflection import Next, field_spans

NEED_A_CRITIC = {"no_critic", "untrained_critic", "shuffled_advice"}
Wrap = Callable[[Policy], Policy]


def applicable_controls(config: Config, strategy: Strategy) -> list[str]:
    """Return the configured controls that can differ from the trained arm.

    A retry writes whole plans, which would be unfair to a planner that was trained for less at a time.
    """
    return [
        name
        for name in dict.fromkeys(config.eval.controls)
        if (config.agent.max_attempts > 1 and strategy.whole_plans) or name == "supervised_only"
        if CRITIC in strategy.roles or name not in NEED_A_CRITIC
        if PLANNER not in config.roles or name != "no_critic"
    ]


@dataclass(frozen=True)
class Shuffled:
    """This critic says all that the trained one does, but with advice that it gave on another task."""

    critic: Policy
    advice: Sequence[tuple[str, str]]
    """Each piece of advice comes with the goal that it was given on."""

    @property
    def is_batched(self) -> bool:
        return getattr(self.critic, "is_batched", True)

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        return [self.swapped(turn) for turn in await self.critic.complete(requests)]

    def swapped(self, turn: Turn) -> Turn:
        if not (span := field_spans(turn.text).get("advice")):
            return turn
        seen, own = turn.prompt[-1]["content"], turn.text[slice(*span)]
        others = [advice for goal, advice in self.advice if advice != own and goal not in seen]
        borrowed = keyed_random(seen).choice(others or [""])
        return turn.model_copy(update={"text": turn.text[: span[0]] + borrowed})

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        return self.critic.fits(prompt, max_tokens)

    def length(self, prompt: Prompt) -> int:
        return self.critic.length(prompt)


def shuffled_advice(
    specs: Sequence[RolloutSpec],
    trained: Sequence[Episode],
    run: Callable[[list[RolloutSpec], Wrap], list[Episode]],
) -> list[Episode]:
    """Play again each episode in which the planner was given advice. The others could not differ."""
    repairs = [[r.advice for r in episode.reflections if r.next is Next.REPLAN] for episode in trained]
    advice = [
        (e.task.goal, text) for e, given in zip(trained, repairs, strict=True) for text in given if text
    ]
    advised = [spec for spec, given in zip(specs, repairs, strict=True) if given]
    played = iter(run(advised, lambda critic: Shuffled(critic, advice)))
    return [next(played) if given else episode for episode, given in zip(trained, repairs, strict=True)]
