"""Controls: what the trained pair must beat before reflection can be said to have helped."""

from collections.abc import Sequence

from misstep.agents.spec import RolloutSpec, Run
from misstep.agents.strategies import Strategy
from misstep.config.schema import Config
from misstep.core.keys import keyed_random
from misstep.types.episode import CRITIC, PLANNER, Episode, Stop, Turn
from misstep.types.reflection import Next, Reflection, Verdict

NEED_A_CRITIC = {"no_critic", "untrained_critic", "shuffled_advice"}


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


def shuffled_advice(
    specs: Sequence[RolloutSpec], trained: Sequence[Episode], run_planner: Run
) -> list[Episode]:
    """Play with the checker's verdicts, each with the rest of the critic's reflection on another task.

    `run_planner` has no critic, so it pauses at each of its turns. The grade is read only then, between runs.
    """
    reflections = [(e.task.id, r) for e in trained for r in e.reflections if r.verdict and not r.problem]
    episodes = run_planner(specs)
    while waiting := [i for i, e in enumerate(episodes) if e.stop is Stop.PAUSED and not e.excluded]:
        going = []
        for episode in (episodes[index] for index in waiting):
            solved = bool(episode.attempts[-1].success)
            others = [r for task, r in reflections if task != episode.task.id and r.is_solved == solved]
            bare = (
                Reflection(verdict=Verdict.SOLVED, next=Next.FINISH)
                if solved
                else Reflection(verdict=Verdict.FAILED)
            )
            reflection = keyed_random(episode.id, len(episode.turns)).choice(others or [bare])
            going.append(
                RolloutSpec.after(episode, script=[*episode.turns, Turn(role=CRITIC, text=str(reflection))])
            )
        for index, episode in zip(waiting, run_planner(going), strict=True):
            if len(episode.turns) <= len(episodes[index].turns):
                episode.excluded = episode.excluded or "the tools answered differently when it was replayed"
            episodes[index] = episode
    return episodes
