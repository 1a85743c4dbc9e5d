"""Finding out whether episodes are kept apart: from the real world, and from each other."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from misstep.config.schema import BUILT_IN_ENVS
from misstep.envs.classes import PlainEnvironment
from misstep.envs.executor import Executor
from misstep.envs.state import database_files
from misstep.rewards.grader import Grader
from misstep.rewards.leaves import leaves, without
from misstep.rollouts.runner import RolloutRunner
from misstep.types.plan import solution_plan
from misstep.types.protocols import Unavailable
from misstep.types.task import Task
from misstep.types.tools import ENDINGS

TASKS = 4


async def note_real_effects(runner: RolloutRunner, tasks: Sequence[Task]) -> None:
    """Refuse tools with no `reset` whose solutions change nothing in sight, and so something out of it.

    A solution that gives no answer is there for its effect. As few as possible are run to look for it.
    """
    plans = ((task, solution_plan(task)) for task in tasks if runner.config.env not in BUILT_IN_ENVS)
    by_last_tool = {plan[-1].tool: task for task, plan in plans if plan and plan[-1].tool not in ENDINGS}
    unseen = ""
    for name, task in list(by_last_tool.items())[:TASKS]:
        with suppress(Unavailable):  # The other checks say why.
            async with runner.environments.open(task) as env:
                if env.resets:
                    return
                if name not in env.tools or env.tools[name].read_only:
                    continue
                has_state = await env.has_own_state()
            if has_state and (solution := await runner.solution(task)):
                if solution.effects:
                    return
                name = name if solution.unseen else ""
            unseen = unseen or name
    if unseen:
        runner.environments.note_outside_effects(unseen)


async def note_sharing(runner: RolloutRunner, tasks: Sequence[Task]) -> None:
    """Have the runner play one episode at a time, if a second instance disturbs the first."""
    environments = runner.environments
    if runner.config.env in BUILT_IN_ENVS or not environments.is_rebuilt:
        return
    chosen = sorted(tasks, key=lambda task: not task.solution)[:TASKS]
    for task, other in zip(chosen, chosen[1:] + chosen[:1], strict=True):
        with suppress(Unavailable):  # If one instance alone does not work, the other checks say why.
            await runner.solution(task)
            if await _is_disturbed(runner, task, other):
                environments.is_shared = True
                return


async def _is_disturbed(runner: RolloutRunner, task: Task, other: Task) -> bool:
    async with runner.environments.open(task) as first:
        await Executor(first).run(solution_plan(task))
        before = await _seen(runner, task, first)
        try:
            async with runner.environments.open(other) as second:
                if await _files(first) & await _files(second) or await _seen(runner, task, first) != before:
                    return True
                await Executor(second).run(solution_plan(other))
            return await _seen(runner, task, first) != before
        except Unavailable:  # Such as for a lock or a port that the first one holds.
            return True


async def _files(env: PlainEnvironment) -> set[str]:
    return await env.inspect(lambda _: database_files(env.attributes))


async def _seen(runner: RolloutRunner, task: Task, env: PlainEnvironment) -> tuple[Any, ...]:
    """Return all that can be told of the state: by reading it, by grading it, and by the solution's reads."""
    reads = [
        call for call in solution_plan(task) if call.tool in env.tools and env.tools[call.tool].read_only
    ]
    await (executor := Executor(env)).run([call for call in reads if not call.uses])
    solution = await runner.solution(task)
    grade = await Grader(task, env, runner.checker, solution).grade(None)
    state = without(leaves(await env.state()), solution.noise if solution else frozenset())
    return state, grade.score, grade.milestones, [step.result for step in executor.log]
