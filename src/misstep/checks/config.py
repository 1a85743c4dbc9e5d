"""Checks of a config's roles, and warnings about its settings and splits. No task is played."""

from collections import Counter

from misstep.backends.recorded import KEY, Recorded
from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import CRITIC, FINAL_CRITIC, LARGE, PLANNER, SOLVER
from misstep.types.messages import USER
from misstep.types.settings import Format, ReviewTime
from misstep.types.task import Task

MANY_TOOLS = 64


def check_role_settings(runner: RolloutRunner) -> None:
    config = runner.config
    roles, aims = config.roles, config.hierarchy
    if LARGE[CRITIC] in roles and LARGE[PLANNER] not in roles:
        raise UserError(
            f"`roles.{LARGE[CRITIC]}` reviews the work of `roles.{LARGE[PLANNER]}`. Add that, or use "
            f"`roles.{CRITIC}` or `roles.{FINAL_CRITIC}` to review the small planner's."
        )
    if aims.screen and not (CRITIC in runner.roles and roles.keys() >= set(LARGE.values())):
        raise UserError(
            "`hierarchy.screen` needs `roles.large_planner`, `roles.large_critic` and a strategy with a "
            "critic. Add what is missing, or turn it off."
        )
    if config.agent.review == ReviewTime.BEFORE and CRITIC not in runner.roles:
        raise UserError(
            f"`agent.review` is `before`, but `{config.strategy}` has no critic to review a change. "
            "Set strategy=reflect, or agent.review=after."
        )
    if USER in roles and config.format is not Format.NATIVE:
        raise UserError(
            "`roles.user` answers replies in words, which only the native format has. Set format=native, "
            "with a model whose chat template has tools."
        )
    if config.train.teacher_budget:
        _check_teacher(config)
    prices = [config.agent.input_price, config.agent.output_price]
    prices += [role.input_price + role.output_price for role in roles.values()]
    for key, value in (("agent.max_cost", config.agent.max_cost), ("hierarchy.budget", aims.budget)):
        if value and not any(prices):
            raise UserError(
                f"`{key}` is money, but nothing has a price. Set `input_price` and `output_price`."
            )
    if (aims.target is not None or aims.budget or aims.router or aims.executors) and not runner.splits.dev:
        raise UserError("`hierarchy` is fitted on dev tasks, and there are none. Set `dev_tasks`.")


def _check_teacher(config: Config) -> None:
    teacher = config.roles.get("large_planner")
    if not (teacher and teacher.url):
        raise UserError("`train.teacher_budget` needs a teacher. Give `roles.large_planner` a `url`.")
    for role, endpoint in config.roles.items():
        if role in LARGE.values() and not endpoint.input_price + endpoint.output_price:
            raise UserError(
                f"`train.teacher_budget` is money, but `roles.{role}` has no price. Set its `input_price` "
                "and `output_price`."
            )
    if not config.train.lesson_weight:
        raise UserError("`train.lesson_weight: 0` would drop what the teacher shows. Raise it.")


def check_replay(runner: RolloutRunner) -> list[str]:
    """See that a recorded large model has logs of the held-out tasks, and return warnings."""
    if not isinstance(large := runner.remote.get(LARGE[PLANNER]), Recorded):
        return []
    if not any(map(large.has, runner.splits.test)):
        raise UserError(f"`{KEY}` has no log of any test task. Add those logs, or use a `url` instead.")
    missing = [task for task in [*runner.splits.dev, *runner.splits.test] if not large.has(task)]
    return [
        f"`{KEY}` has no log of {len(missing)} dev and test tasks, such as {task.place}. The large "
        "model's figures leave them out."
        for task in missing[:1]
    ]


def config_warnings(runner: RolloutRunner, most_tools: int) -> list[str]:
    splits, warnings = runner.splits, []
    seen: dict[str, Task] = {}
    copies = [(t, seen[t.fingerprint]) for t in splits.train if seen.setdefault(t.fingerprint, t) is not t]
    if copies:
        copy, first = copies[0]
        warnings.append(f"{len(copies)} training tasks are duplicates; {copy.place} repeats {first.place}.")
    for name, held in (("dev", splits.dev), ("test", splits.test)):
        if shared := [task for task in held if task.fingerprint in seen]:
            warnings.append(
                f"{len(shared)} {name} tasks are also training tasks, so their scores will flatter; "
                f"the first is {shared[0].place}."
            )
    ids = Counter(task.id for task in seen.values())
    if reused := [name for name, count in ids.items() if count > 1]:
        warnings.append(f"{len(reused)} ids name more than one task; the first is `{reused[0]}`.")
    if USER not in runner.config.roles and (task := next((t for t in splits.train if t.user), None)):
        warnings.append(
            f"{task.place}: nothing reads `user`. Give `roles.user` an endpoint to play the user."
        )
    if not any(task.solution for task in splits.train):
        warnings.append("No training task has a solution, so the planner gets no warm start. Add a few.")
    if most_tools > MANY_TOOLS and not runner.config.agent.max_tools:
        warnings.append(
            f"A prompt lists {most_tools} tools. Set `agent.max_tools` to show only the likely ones."
        )
    has_critic, config = CRITIC in runner.roles, runner.config
    if config.agent.constrained and config.format is Format.NATIVE:
        warnings.append("`agent.constrained` holds only plans to their tools. Set format=plan to use it.")
    idle = {CRITIC: not has_critic, FINAL_CRITIC: not has_critic, SOLVER: config.strategy != "rewoo"}
    warnings += [
        f"`roles.{role}` is never asked by this strategy." for role in config.roles if idle.get(role)
    ]
    if runner.local == (CRITIC,) and config.train.max_steps and config.train.critic_learning_rate == 0:
        warnings.append(
            "The planner is remote and `train.critic_learning_rate` is 0, so RL will train nothing. "
            "Raise that rate, or set `train.max_steps=0`."
        )
    goals = {task.goal.casefold() for task in splits.train if not task.history}
    if alike := [t for t in splits.test if t.fingerprint not in seen and t.goal.casefold() in goals]:
        warnings.append(
            f"{len(alike)} test tasks have a training task's goal, with another `setup`; the first is "
            f"{alike[0].place}."
        )
    if len(splits.test) < 30:
        warnings.append(f"Only {len(splits.test)} test tasks, so the results will have wide intervals.")
    return warnings
