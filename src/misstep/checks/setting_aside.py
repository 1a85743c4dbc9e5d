"""Taking solutions that cannot be used out of a runner's tasks."""

from misstep.algorithms.pruning import pruned
from misstep.core.errors import UserError
from misstep.rollouts.runner import RolloutRunner
from misstep.types.plan import solution_lines, solution_plan
from misstep.types.protocols import Inspectable
from misstep.types.task import Task


async def set_logs_aside(runner: RolloutRunner, stale: dict[int, str]) -> list[str]:
    """Take away the logs' solutions that do not replay, and return warnings. `stale` gives each reason."""
    splits, reasons = runner.splits, [why for why in stale.values() if why]
    first = f" The first is {reasons[0]}" if reasons else ""
    before = len(splits.train) + len(splits.dev) + len(splits.test)
    for split in (splits.train, splits.dev, splits.test):
        kept = [await without_solution(runner, task) if id(task) in stale else task for task in split]
        split[:] = filter(None, kept)
    has_solution = any(task.solution is not None for task in splits.train)
    if stale and not (splits.train and splits.test and (has_solution or not reasons)):
        raise UserError(
            f"`logs`: too few succeed on {runner.environments.name}.{first} Check the labels, and give each "
            "log the `setup` that it began with."
        )
    warnings = [f"{len(reasons)} logs that seemed good fail on a replay.{first}"] if reasons else []
    if dropped := before - len(splits.train) - len(splits.dev) - len(splits.test):
        warnings.append(f"{dropped} goals with no good log are left out. A `checker` could grade them.")
    return warnings


async def prune_logged_reads(runner: RolloutRunner) -> None:
    """A log that only reads is graded by its calls, so its needless ones must not be demanded."""
    splits = runner.splits
    for task in [*splits.train, *splits.dev, *splits.test]:
        if task.is_logged and task.solution and (replay := await runner.solution(task)) and replay.only_reads:
            task.solution = solution_lines(await pruned(runner, task, solution_plan(task))) or task.solution


async def without_solution(runner: RolloutRunner, task: Task) -> Task | None:
    async with runner.environments.open(task) as env:
        return (
            task.model_copy(update={"solution": None, "reply": ""})
            if await has_grader(runner, task, env)
            else None
        )


async def has_grader(runner: RolloutRunner, task: Task, env: Inspectable) -> bool:
    """Return whether anything but a solution can grade the task."""
    if runner.checker or runner.judge or task.answer is not None:
        return True
    return await env.inspect(lambda instance: hasattr(instance, "get_reward"))
