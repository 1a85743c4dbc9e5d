"""Checks before any training: that every task opens and can be graded, and that solutions work."""

import asyncio
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from misstep.checks.config import check_replay, check_role_settings, config_warnings
from misstep.checks.preview import check_fit
from misstep.checks.setting_aside import has_grader, prune_logged_reads, set_logs_aside, without_solution
from misstep.checks.study import Study
from misstep.config.schema import NO_TOOLS
from misstep.core.errors import UserError, suggest
from misstep.core.extras import require
from misstep.envs.executor import Executor
from misstep.render.grounding import guessed_ids
from misstep.rewards.grader import Grader
from misstep.rollouts.isolation import note_real_effects, note_sharing
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import Episode, messages_of
from misstep.types.plan import parse_plan, solution_plan
from misstep.types.protocols import Unavailable
from misstep.types.task import LOOK, Task
from misstep.types.tools import ENDINGS, Tool

MAX_PROBLEMS = 10
COPIES = 5
FEW = 0.1
"""Up to this share of the solutions may be set aside. More than that points to a fault in the tools."""


class BadSolution(UserError):
    """A task's solution cannot be run, or does not solve it."""


@dataclass
class Findings:
    tools: dict[str, Tool] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    solved_by_nothing: list[str] = field(default_factory=list)
    """These are the places of the tasks that doing nothing solves."""
    prompt_sizes: list[tuple[int, Task]] = field(default_factory=list)
    """Each task is paired with the number of characters in its prompt that can never be cut."""
    set_aside: list[str] = field(default_factory=list)
    """Each entry says why a bad solution is not used."""


def check(runner: RolloutRunner) -> Findings:
    """Raise UserError for anything that would spoil a run.

    It also takes a few bad solutions out of the runner's tasks, and tells it which ones guess an id and what
    the training solutions show of each tool.
    """
    _ = runner.splits  # Reading them may open environments, on a loop of its own.
    findings = asyncio.run(_check(runner))
    check_fit(runner, findings.prompt_sizes)
    return findings


async def _check(runner: RolloutRunner) -> Findings:
    splits, findings = runner.splits, Findings()
    if runner.judge:
        await runner.judge.check()
    check_role_settings(runner)
    for extra, is_used in (
        ("constrained", runner.config.agent.constrained),
        ("search", runner.config.agent.max_tools),
    ):
        if is_used:
            require(extra)
    for policy in runner.remote.values():
        await policy.check()
    replay_warnings = check_replay(runner)
    await note_real_effects(runner, splits.train)
    if any(strategy.searches for strategy in (runner.loop.strategy, *runner.loop.executors.values())):
        await _check_copies(runner)
    problems: list[str] = []
    study, most_tools, neighbours = Study(), 0, dict[tuple[str, str], None]()
    tasks, bad = [*splits.train, *splits.dev, *splits.test], set()
    most_bad = FEW * sum(task.solution is not None for task in tasks)
    stale: dict[int, str] = {}
    for number, task in enumerate(tasks):
        try:
            tools = await _check_task(runner, task, study if number < len(splits.train) else None, findings)
            findings.tools |= tools
            most_tools = max(most_tools, len(tools))
            neighbours |= dict.fromkeys(pairwise(tools))
        except Unavailable as error:
            problems.append(f"{task.place}: {error}. Fix that, or this task's `setup`.")
        except BadSolution as error:
            if task.is_logged:  # Nobody vouched for it.
                stale[id(task)] = str(error)
            else:
                bad.add(id(task))
                findings.set_aside.append(str(error))
        except UserError as error:
            problems.append(str(error))
        if len(problems) + len(bad) * (len(bad) > most_bad) >= MAX_PROBLEMS:
            problems.append("Stopped looking there; later tasks may have problems too.")
            break
    if problems or len(bad) > most_bad:
        raise UserError("\n".join(dict.fromkeys([*findings.set_aside[:MAX_PROBLEMS], *problems])))
    for split in (splits.train, splits.dev, splits.test) if bad else ():
        kept = [await without_solution(runner, task) if id(task) in bad else task for task in split]
        split[:] = filter(None, kept)
    dropped = len(tasks) - len(splits.train) - len(splits.dev) - len(splits.test)
    of_logs = await set_logs_aside(runner, stale)
    await note_sharing(runner, splits.train)
    findings.tools = {
        name: study.applied_to(findings.tools[name]) for name in _in_order(findings.tools, neighbours)
    }
    runner.environments.studied = findings.tools
    await prune_logged_reads(runner)
    findings.warnings = [*splits.warnings, *of_logs, *replay_warnings, *config_warnings(runner, most_tools)]
    findings.warnings += await _state_warnings(runner)
    if bad:
        summary = (
            f"{len(bad)} solutions are set aside, and with them {dropped} tasks that nothing else grades."
        )
        findings.warnings += [summary, *findings.set_aside]
    if guessing := [task for task in tasks if task.fingerprint in runner.guessing and not task.is_logged]:
        findings.warnings.append(
            f"{len(guessing)} solutions use an id that neither the goal nor a result shows, such as "
            f"{runner.guessing[guessing[0].fingerprint]} at {guessing[0].place}. They grade their tasks, "
            "and are taught only after look-ups that find the id. Add those, or give logs that have them "
            "as `warm_start.episodes`."
        )
    if idle := findings.solved_by_nothing:
        findings.warnings.append(
            f"Doing nothing solves {len(idle)} tasks, such as {idle[0]}. Unless that is meant, make the "
            "solution or the checker ask for what the goal does."
        )
    return findings


async def _state_warnings(runner: RolloutRunner) -> list[str]:
    name, warnings = runner.environments.name, []
    if runner.environments.is_shared:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError(
                f"Instances of {name} share their state, so several processes would spoil each other's "
                "episodes. Launch one process, or have `reset` give each instance a database of its own."
            )
        warnings.append(
            f"Instances of {name} share their state, so episodes run one at a time. To run them faster, have "
            "`reset` give each instance its own."
        )
    task = next((task for task in runner.splits.train if task.solution), None)
    solution = await runner.solution(task) if task and not runner.checker else None
    if solution and solution.is_blind:
        warnings.append(
            f"misstep cannot read all of {name}'s state, so each call that is not marked read-only is graded "
            "as a change. To grade by outcome, give it a `snapshot()`."
        )
    return warnings


async def _check_copies(runner: RolloutRunner) -> None:
    """Refuse an environment whose copies share its state, since a search would change the real thing."""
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


async def _check_task(
    runner: RolloutRunner, task: Task, study: Study | None, findings: Findings
) -> dict[str, Tool]:
    """Check one task. Only a training task has a `study`: nothing is learned or sized from the others."""
    name = runner.environments.name
    if task.followups and task.solution is None and any(turn.solution for turn in task.followups):
        raise UserError(f"{task.place}: only a later turn has a solution. Add one here too.")
    solution = await runner.solution(task)  # First, since instances may share their state.
    async with runner.environments.open(task) as env:
        if not env.tools and task.tools is None and runner.config.env != NO_TOOLS:
            raise UserError(f"`env`: {name} has no tools. Give it a public method or function for each one.")
        if task.solution is None and not await has_grader(runner, task, env):
            if task.is_logged:
                raise BadSolution("")
            raise UserError(
                f"{task.place}: nothing can grade this task. Add a `solution` or `answer`, or set `checker` "
                "or `judge`."
            )
        schemas = sum(len(tool.description) + len(str(tool.parameters)) for tool in env.tools.values())
        findings.prompt_sizes.append((schemas + len(task.system) + len(task.goal), task))
        episode = Episode(task=task)
        episode.begin(task.system or runner.config.system, env.messages)
        plan = solution_plan(task)
        if task.solution is not None:
            if (
                len(parse_plan("\n".join(task.solution))) < len([s for s in task.solution if s != LOOK])
                and not plan[-1].problem
            ):
                raise BadSolution(
                    f"{task.place}: the solution goes on after `{plan[-1].tool}`. Put that last."
                )
            if study and len(plan) > runner.config.agent.max_plan_steps:
                raise BadSolution(
                    f"{task.place}: the solution has {len(plan)} steps. Raise `agent.max_plan_steps`."
                )
        for call in plan:
            if not call.problem and call.tool not in env.tools | ENDINGS:
                raise BadSolution(
                    f"{task.place}: solution step {call.number} calls `{call.tool}`, which {name} does not "
                    f"have.{suggest(call.tool, env.tools)}"
                )
        grader = Grader(task, env, runner.checker, solution, pass_score=runner.config.pass_score)
        executor = Executor(env, watcher=grader)
        await executor.run(plan if task.solution is not None else [])
    if grader.starts[0].success:
        findings.solved_by_nothing.append(task.place)
    if task.solution is not None:
        if failed := next((step for step in executor.log if not step.ok), None):
            raise BadSolution(
                f"{task.place}: solution step {failed.number}, {failed.call}, fails: {failed.error}. "
                "Fix the step or the task's `setup`."
            )
        if not grader.ends[0].success:
            unmet = grader.error or ", ".join(n for n, met in grader.ends[0].milestones.items() if not met)
            raise BadSolution(
                f"{task.place}: the solution runs but does not succeed (not met: {unmet or 'the goal'}). "
                "Fix the solution or the checker, and see that `reset` always makes the same state."
            )
        if study:
            study.note(executor.log, grader.ends[0].milestones)
        episode.messages += messages_of(executor.log)
        if guesses := guessed_ids(episode, executor.log, env.tools.values()):
            runner.guessing[task.fingerprint] = guesses[0]
    return env.tools


def _in_order(names: Iterable[str], neighbours: Iterable[tuple[str, str]]) -> list[str]:
    """Order the tools as every task shows them, if the tasks agree. A served bundle keeps to it."""
    graph = TopologicalSorter[str](dict.fromkeys(names, ()))
    for earlier, later in neighbours:
        graph.add(later, earlier)
    try:
        return [*graph.static_order()]
    except CycleError:
        return [*names]
