"""Watching an RL run for collapse."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from misstep.algorithms.groups import Rollouts
from misstep.core.errors import UserError
from misstep.rollouts.rates import share
from misstep.train.checkpoints import State
from misstep.types.episode import ROLES, Episode
from misstep.types.tools import ENDINGS

STREAK = 3
"""A sign of collapse raises an alert once it has lasted this many steps in a row."""
GAP = 0.1
REWARD_RISE, DEV_FALL = 0.05, 0.05
Alert = tuple[str, str]

COLLAPSES = {
    "flat": (
        "Nothing to learn from",
        "Every group was flat for {} steps in a row. If success is low, add solutions or raise "
        "train.temperature; if it is high, the tasks are too easy.",
    ),
    "endless": (
        "Plans never stop",
        "Most plans ran to a limit for {} steps in a row. Run `misstep check` to see whether a reward pays "
        "for length, or raise agent.max_plan_tokens and agent.max_plan_steps.",
    ),
    "idle": (
        "Plans stop at once",
        "Most plans failed without calling a tool for {} steps in a row. Run `misstep check` to see "
        "whether a reward favours quitting.",
    ),
    "verdict": (
        "The verdict is constant",
        "The critic judged solved and failed attempts all alike in {} rounds in a row. Raise "
        "warm_start.critic_examples, or lower train.critic_learning_rate.",
    ),
}


def after_step(state: State, rollouts: Rollouts, metrics: dict[str, Any], max_steps: int) -> Iterator[Alert]:
    """Yield the alerts that an RL step raises. `max_steps` is the limit on calls in a plan."""
    first = [episode for episode in rollouts.first if episode.attempts and not episode.excluded]
    signs = {
        "flat": metrics["flat_groups"] == 1,
        "endless": _most([_is_endless(episode, max_steps) for episode in first]),
        "idle": _most([not e.success and all(step.tool in ENDINGS for step in e.steps) for e in first]),
        "verdict": _is_constant(rollouts.branches),
    }
    for name, seen in signs.items():
        if seen is not None:  # Otherwise the step says nothing either way.
            streak = state.streaks[name] = state.streaks.get(name, 0) + 1 if seen else 0
            if streak and streak % STREAK == 0:
                yield COLLAPSES[name][0], COLLAPSES[name][1].format(streak)
    for role in ROLES:
        if (gap := metrics.get(f"{role}/logprob_gap", 0)) > GAP:
            yield (
                "Sampler and trainer disagree",
                f"The {role}'s log-probabilities differ by {gap:.2f} a token. Try runtime.dtype=float32.",
            )


def after_dev(state: State) -> Iterator[Alert]:
    if len(state.dev_success) < 2:
        return
    (start, before), (end, now) = sorted(state.dev_success.items())[-2:]
    rewards = [reward for step, reward in sorted(state.rewards.items()) if start < step <= end]
    half = len(rewards) // 2
    if half and before - now >= DEV_FALL and fmean(rewards[-half:]) - fmean(rewards[:half]) >= REWARD_RISE:
        yield (
            "Reward is rising while dev success falls",
            f"Dev success went from {before:.0%} at step {start} to {now:.0%} at step {end}. A reward is "
            "being gamed, or the tasks learned by heart. The bundle takes the best step on dev tasks.",
        )


def stop_if_broken(state: State, exclusions: Sequence[str]) -> None:
    reasons = [reason for reason in exclusions if reason]
    streak = state.streaks["broken"] = state.streaks.get("broken", 0) + 1 if _most(exclusions) else 0
    if streak >= STREAK:
        raise UserError(
            f"Most episodes were left out for {STREAK} steps in a row ({reasons[0]}). "
            "Fix that, then run the same command with --resume."
        )


def _most(hits: Sequence[object]) -> bool | None:
    fraction = share(hits)
    return None if fraction is None else fraction > 0.5


def _is_endless(episode: Episode, max_steps: int) -> bool:
    turn = episode.turns[0]
    written = len(episode.steps) if turn.stepwise else 0 if turn.ended else turn.text.count("\n")
    return not episode.success and (turn.cut or written >= max_steps)


def _is_constant(branches: Sequence[Episode]) -> bool | None:
    reviewed = [episode for episode in branches if episode.reflections and not episode.excluded]
    if len({episode.attempts[0].success for episode in reviewed}) < 2:
        return None
    return len({episode.reflections[0].is_solved for episode in reviewed}) == 1
