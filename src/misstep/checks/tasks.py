"""Checks before any training: that every task opens and can be graded, and that solutions work."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from misstep.checks.study import Study
from misstep.config.schema import NO_TOOLS
from misstep.core.errors import UserError, suggest
from misstep.envs.executor import Executor
from misstep.rewards.grader import Grader
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import CRITIC, FINAL_CRITIC, LARGE, PLANNER, SOLVER
from misstep.types.plan import parse_plan, solution_plan
from misstep.types.protocols import Inspectable, Unavailable
from misstep.types.task import Task
from misstep.types.tools import ENDINGS, Tool

MAX_PROBLEMS = 10
COPIES = 5
MANY_TOOLS = 64


@dataclass
class Findings:
    tools: dict[str, Tool] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    solved_by_nothing: list[str] = field(default_factory=list)
    """Their places."""


def check(runner: RolloutRunner) -> Findings:
    """Raises UserError for anything that would spoil a run.

    It also teaches the runner what the training solutions show of each tool.
    """
    return asyncio.run(_check(runner))


async def _check(runner: RolloutRunner) -> Findings:
    splits, findings = runner.splits, Findings()
    if runner.judge:
        await runner.judge.check()
    _check_roles(runner)
    for policy in runner.remote.values():
        await policy.check()
    if any(strategy.searches for strategy in (runner.loop.strategy, *runner.loop.executors.values())):
        await _check_copies(runner)
    problems: list[str] = []
    study, most_tools = Study(), 0
    for number, task in enumerate([*splits.train, *splits.dev, *splits.test]):
        try:
            tools = await _check_task(
                runner, task, study if number < len(splits.train) else Study(), findings
            )
            findings.tools |= tools
            most_tools = max(most_tools, len(tools))
        except Unavailable as error:
            problems.append(f"{task.place}: {error}. Fix that, or this task's `setup`.")
        except UserError as error:
            problems.append(str(error))
        if len(problems) == MAX_PROBLEMS:
            problems.append("Stopped looking there; later tasks may have problems too.")
            break
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    findings.tools = {name: study.applied_to(tool) for name, tool in findings.tools.items()}
    runner.environments.studied = findings.tools
    findings.warnings = [*splits.warnings, *_warnings(runner, most_tools)]
    if idle := findings.solved_by_nothing:
        findings.warnings.append(
            f"Doing nothing solves {len(idle)} tasks, such as {idle[0]}. Unless that is meant, make the "
            "solution or the checker ask for what the goal does."
        )
    return findings


def _check_roles(runner: RolloutRunner) -> None:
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
    prices = [config.agent.input_price, config.agent.output_price]
    prices += [own.input_price + own.output_price for own in roles.values()]
    for key, value in (("agent.max_cost", config.agent.max_cost), ("hierarchy.budget", aims.budget)):
        if value and not any(prices):
            raise UserError(
                f"`{key}` is money, but nothing has a price. Set `input_price` and `output_price`."
            )
    if (aims.target is not None or aims.budget or aims.router or aims.executors) and not runner.splits.dev:
        raise UserError("`hierarchy` is fitted on dev tasks, and there are none. Set `dev_tasks`.")


async def _check_copies(runner: RolloutRunner) -> None:
    """A copy that shares state with its original would let a search change the real thing."""
    for task in [task for task in runner.splits.train if task.solution][:COPIES] or runner.splits.train[:1]:
        async with runner.environments.open(task) as env:
            before = await env.state()
            async with env.copy() as twin:
                await Executor(twin).run(solution_plan(task))
            if await env.state() != before:
                raise UserError(
                    f"{task.place}: calls on a copy of {runner.environments.name} changed the original. "
                    "Give it a `__deepcopy__` that shares no state, or choose another `strategy`."
                )


async def _check_task(runner: RolloutRunner, task: Task, study: Study, findings: Findings) -> dict[str, Tool]:
    name = runner.environments.name
    if task.followups and task.solution is None and any(turn.solution for turn in task.followups):
        raise UserError(f"{task.place}: only a later turn has a solution. Add one here too.")
    async with runner.environments.open(task) as env:
        if not env.tools and task.tools is None and runner.config.env != NO_TOOLS:
            raise UserError(f"`env`: {name} has no tools. Give it a public method or function for each one.")
        await _check_gradable(runner, task, env)
        plan = solution_plan(task)
        if task.solution is not None:
            if len(parse_plan("\n".join(task.solution))) < len(task.solution) and not plan[-1].problem:
                raise UserError(f"{task.place}: the solution goes on after `{plan[-1].tool}`. Put that last.")
            if len(plan) > runner.config.agent.max_plan_steps:
                raise UserError(
                    f"{task.place}: the solution has {len(plan)} steps. Raise `agent.max_plan_steps`."
                )
        for call in plan:
            if not call.problem and call.tool not in env.tools | ENDINGS:
                raise UserError(
                    f"{task.place}: solution step {call.number} calls `{call.tool}`, which {name} does not "
                    f"have.{suggest(call.tool, env.tools)}"
                )
        grader = Grader(task, env, runner.checker, await runner.solution(task))
        executor = Executor(env, watcher=grader)
        await executor.run(plan if task.solution is not None else [])
    if grader.starts[0].success:
        findings.solved_by_nothing.append(task.place)
    if task.solution is not None:
        if failed := next((step for step in executor.log if not step.ok), None):
            raise UserError(
                f"{task.place}: solution step {failed.number}, {failed.call}, fails: {failed.error}. "
                "Fix the step or the task's `setup`."
            )
        if not grader.ends[0].success:
            unmet = ", ".join(name for name, met in grader.ends[0].milestones.items() if not met)
            raise UserError(
                f"{task.place}: the solution runs but does not succeed (not met: {unmet or 'the goal'}). "
                "Fix the solution or the checker, and see that `reset` always makes the same state."
            )
        study.note(executor.log, grader.ends[0].milestones)
    return env.tools


async def _check_gradable(runner: RolloutRunner, task: Task, env: Inspectable) -> None:
    has_reward = await env.inspect(lambda instance: hasattr(instance, "get_reward"))
    if not (
        runner.checker or runner.judge or has_reward or task.solution is not None or task.answer is not None
    ):
        raise UserError(
            f"{task.place}: nothing can grade this task. Add a `solution` or `answer`, or set `checker` or "
            "`judge`."
        )


def _warnings(runner: RolloutRunner, most_tools: int) -> list[str]:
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
    if not any(task.solution for task in splits.train):
        warnings.append("No training task has a solution, so the planner gets no warm start. Add a few.")
    if most_tools > MANY_TOOLS and not runner.config.agent.max_tools:
        warnings.append(
            f"A prompt lists {most_tools} tools. Set `agent.max_tools` to show only the likely ones."
        )
    has_critic, config = CRITIC in runner.roles, runner.config
    idle = {CRITIC: not has_critic, FINAL_CRITIC: not has_critic, SOLVER: config.strategy != "rewoo"}
    warnings += [
        f"`roles.{role}` is never asked by this strategy." for role in config.roles if idle.get(role)
    ]
    if runner.local == (CRITIC,) and config.train.max_steps and not config.train.critic_learning_rate:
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
