"""Sizing a run to its tasks, and saying how long it will take."""

import math
from collections.abc import Sequence

from misstep.config.schema import Config
from misstep.data.tasks import Splits
from misstep.render.matches import literals_of
from misstep.types.episode import CRITIC
from misstep.types.plan import solution_plan
from misstep.types.task import Task
from misstep.types.tools import ENDINGS

PLANS_SEEN = 96
"""Few solutions are repeated until about this many have been seen."""
MANY_SOLUTIONS = 1000
MOST_STEPS_IN_A_PLAN = 32
TOKENS_FOR_A_STEP = 22
SPELLED_SHARE = 1 / 3
LEAST_REVIEWS, LEAST_RL_STEPS = 200, 8
EVAL_STEPS, PATIENCE = 16, 3
"""A long run is measured this often, and ends after this many measurements with no new best."""

# What each costs beside one of the planner's examples, as measured on a CPU. An episode's is for each role.
CRITIC_EXAMPLE, ROLLOUT, EPISODE, BASE_EPISODE, REPLAYED_EPISODE = 0.5, 1.7, 1.2, 4.3, 0.3
TURNS_POWER = 0.75
"""An episode's cost grows by about this power of its turns."""


def size(config: Config, splits: Splits) -> None:
    """Fill in the settings that the user left out. The run's config.yaml records them."""
    train = config.train
    one_pass = max(LEAST_RL_STEPS, math.ceil(len(splits.train) / train.tasks_per_step))
    is_long = "max_steps" not in train.model_fields_set and one_pass > EVAL_STEPS * (PATIENCE + 1)
    longest = max(len(solution_plan(task)) for task in splits.train)
    steps = _within(longest, config.agent.max_plan_steps, MOST_STEPS_IN_A_PLAN)
    for section, key, value in (
        (train, "max_steps", one_pass),
        (train, "eval_steps", EVAL_STEPS if is_long else None),
        (train, "patience", PATIENCE if is_long else None),
        (config.agent, "checklist_first", _goals_spell_calls(splits.train)),
        (config.agent, "max_plan_steps", steps),
        (config.agent, "max_plan_tokens", max(config.agent.max_plan_tokens, TOKENS_FOR_A_STEP * longest)),
    ):
        if key not in section.model_fields_set:
            setattr(section, key, value)


def _goals_spell_calls(tasks: Sequence[Task]) -> bool:
    """Return whether the values in solutions can be read off the goal, as a checklist has to be."""
    spelled = [
        all(str(value).casefold() in task.goal.casefold() for call in calls for value in literals_of(call))
        for task in tasks
        if (calls := [call for call in solution_plan(task) if call.tool not in ENDINGS])
    ]
    return sum(spelled) >= SPELLED_SHARE * len(spelled)


def epochs_for(solutions: int) -> int:
    return 1 if solutions >= MANY_SOLUTIONS else _within(math.ceil(PLANS_SEEN / max(1, solutions)), 2, 8)


def reviews_for(config: Config, solutions: int) -> int:
    """Return how many reviews the critic's warm start takes: unless set, a good and a bad one a solution."""
    given = config.warm_start.critic_examples
    return max(LEAST_REVIEWS, 2 * solutions) if given is None else given


def expected_seconds(
    config: Config, splits: Splits, roles: tuple[str, ...], examples: int, turns: float, seconds_each: float
) -> float:
    """Estimate roughly how long a run takes, from the time of the planner's first warm-start examples.

    An episode has about `turns` examples.
    """
    warm, train, test = config.warm_start, config.train, config.eval
    reviews = reviews_for(config, sum(bool(task.solution) for task in splits.train))
    critic = reviews + min(warm.checklist_examples, 2 * len(splits.train))
    warming = examples + CRITIC_EXAMPLE * critic * (CRITIC in roles)
    rl = turns**TURNS_POWER * ROLLOUT * train.max_steps * train.tasks_per_step * train.num_generations
    training = max(warming, min(warming + rl, 60 * (train.max_minutes or math.inf) / seconds_each))
    tested = min(len(splits.test), test.max_tasks or math.inf)
    based = min(tested, test.max_base_tasks or math.inf)
    baselines = len({"no_critic", "supervised_only"} & set(test.controls))
    whole = (2 + baselines) * (tested + min(len(splits.dev), test.max_dev_tasks))
    replayed = len(test.controls) * tested * (CRITIC in roles) + 3 * min(test.broken_plans, tested) * (
        1 + test.repair_samples
    )
    testing = EPISODE * len(roles) * whole + BASE_EPISODE * based + REPLAYED_EPISODE * replayed
    return seconds_each * ((1 + baselines) * training + turns**TURNS_POWER * testing)


def _within(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
