"""Reading tasks, and splitting them into training, dev and test sets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from misstep.config.schema import LOGS, Columns, Config
from misstep.core.errors import UserError
from misstep.core.keys import digest
from misstep.data.columns import Reader
from misstep.data.logs.tasks import conversation_tasks, keys_of, logged_tasks, opening_keys
from misstep.data.tables import read_rows
from misstep.plugins import generated_rows
from misstep.types.plan import render_plan, solution_plan
from misstep.types.settings import Format
from misstep.types.task import Task

TEST_SHARE, DEV_SHARE = 0.2, 0.1


@dataclass(frozen=True)
class Splits:
    train: list[Task]
    dev: list[Task]
    test: list[Task]
    given: int
    """This is how many tasks `tasks` held, before any were held out."""
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{len(self.train)} training, {len(self.dev)} dev and {len(self.test)} test tasks"


def load_splits(config: Config, hints: Mapping[str, Any] | None = None) -> Splits:
    """Read and split the config's tasks. `hints` are the types that the environment's `reset` takes."""
    warnings: list[str] = []
    is_v1 = config.format is Format.PLAN_V1  # Its runs must find the very tasks that they began with.

    def read(key: str) -> list[Task]:
        sources = [*filter(None, [getattr(config, key)]), *config.logs * (key == "tasks")]
        if sources and config.env == LOGS:
            return logged_tasks(sources, config.agent.max_plan_steps, warnings, config.format)
        if not getattr(config, key):
            return []
        tasks = read_tasks(getattr(config, key), key, config.columns, warnings, hints, is_v1)
        return [*map(_without_conversation, tasks)] if is_v1 else tasks

    train, test, dev = map(read, ("tasks", "eval_tasks", "dev_tasks"))
    if config.logs and config.env != LOGS:
        train += _new(conversation_tasks(config.logs, warnings, config.format), _by_turn(train), dev + test)
    if not (given := len(train)):
        raise UserError("No task is left to train on. Give `tasks` or `logs` that are not dev or test tasks.")
    if not config.eval_tasks:
        train, test = _hold_out(train, TEST_SHARE, "test", at_least=1)
    if not config.dev_tasks:
        train, dev = _hold_out(train, DEV_SHARE, "dev", at_least=0)
    held = {task.fingerprint for task in [*dev, *test]}
    if not is_v1 and 0 < len(kept := [task for task in train if task.fingerprint not in held]) < len(train):
        warnings.append(
            f"{len(train) - len(kept)} tasks are also dev or test tasks, so they are not trained on."
        )
        train = kept
    return Splits(_by_turn(train), _by_turn(dev), _by_turn(test), given, warnings)


def _new(logged: list[Task], given: list[Task], held: list[Task]) -> list[Task]:
    """Return the logs' tasks, less those that are given, and any whose conversation a held-out one begins."""
    known, apart = ({key for task in tasks for key in keys_of(task)} for tasks in (given + held, held))
    return [task for task in logged if keys_of(task)[0] not in known and opening_keys(task)[0] not in apart]


def _without_conversation(task: Task) -> Task:
    """Drop what the first format never reads. It would change the hashes, and so a run's splits."""
    bare = task.model_copy(update={"system": "", "messages": [], "user": ""})
    bare.id = bare.fingerprint if task.id == task.fingerprint else task.id
    return bare


def _by_turn(tasks: list[Task]) -> list[Task]:
    """Make each follow-up a task too, as far as there are solutions that lead up to it."""
    turns = []
    for task in tasks:
        turns.append(task)
        while task.followups and task.solution is not None:
            turns.append(task := task.next_turn([render_plan(solution_plan(task))]))
    return turns


def first_few(tasks: list[Task], limit: int | None) -> list[Task]:
    """Return a fixed sample that does not follow the file's order, which is often by category."""
    return sorted(tasks, key=lambda task: digest("sample", task.id))[:limit]


def read_tasks(
    source: str,
    key: str,
    columns: Columns | None = None,
    warnings: list[str] | None = None,
    hints: Mapping[str, Any] | None = None,
    is_v1: bool = False,
) -> list[Task]:
    """Read the tasks in a file or a dataset, or those that a function named as `path.py:name` returns."""
    reader = Reader(columns or Columns())
    is_function = ":" in source and source.rpartition(":")[2].isidentifier()
    rows = (
        generated_rows(source, key, "task")
        if is_function
        else read_rows(source, reader.columns.goal, not is_v1)
    )
    tasks = reader.tasks(rows, None if is_v1 else hints or {})
    if not tasks:
        raise UserError(
            f'{source}: holds no tasks. Add lines such as {{"goal": "...", "solution": ["..."]}}.'
        )
    if key == "tasks":
        reader.check_found(source)
    if reader.unused and warnings is not None:
        warnings.append(
            f"{next(iter(reader.unused.values()))}: nothing reads `{'`, `'.join(reader.unused)}`. Map that "
            "in `columns`, or list it in `columns.ignore`."
        )
    return tasks


def _hold_out(tasks: list[Task], share: float, salt: str, at_least: int) -> tuple[list[Task], list[Task]]:
    """Split by content, so that copies stay together and neither the seed nor the order matters."""
    # A later turn of a log shows the earlier ones' calls, so they stay together too.
    groups = [opening_keys(task)[0] if task.is_logged else task.fingerprint for task in tasks]
    distinct = sorted(set(groups), key=lambda group: digest(salt, group))
    held = set(distinct[: min(max(at_least, round(len(distinct) * share)), len(distinct) - 1)])
    pairs = list(zip(tasks, groups, strict=True))
    return [t for t, group in pairs if group not in held], [t for t, group in pairs if group in held]
