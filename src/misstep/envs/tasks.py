"""Reading tasks, and splitting them into training, dev and test sets."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from misstep import plugins
from misstep.config.schema import Config
from misstep.core.errors import UserError, describe, suggest
from misstep.core.files import read_json_lines
from misstep.core.keys import digest
from misstep.core.plan import render_plan, solution_plan
from misstep.core.task import Task

KEYS = [name for name in Task.model_fields if name not in ("place", "history")]
TEST_SHARE, DEV_SHARE = 0.2, 0.1


@dataclass(frozen=True)
class Splits:
    train: list[Task]
    dev: list[Task]
    test: list[Task]
    given: int
    """How many tasks `tasks` held, before any were held out."""

    def __str__(self) -> str:
        return f"{len(self.train)} training, {len(self.dev)} dev and {len(self.test)} test tasks"


def load_splits(config: Config) -> Splits:
    train = read_tasks(config.tasks, "tasks")
    given = len(train)
    if config.eval_tasks:
        test = read_tasks(config.eval_tasks, "eval_tasks")
    else:
        train, test = _hold_out(train, TEST_SHARE, "test", at_least=1)
    if config.dev_tasks:
        dev = read_tasks(config.dev_tasks, "dev_tasks")
    else:
        train, dev = _hold_out(train, DEV_SHARE, "dev", at_least=0)
    return Splits(_by_turn(train), _by_turn(dev), _by_turn(test), given)


def _by_turn(tasks: list[Task]) -> list[Task]:
    """Each follow-up becomes a task too, as far as there are solutions that lead up to it."""
    turns = []
    for task in tasks:
        turns.append(task)
        while task.followups and task.solution is not None:
            turns.append(task := task.next_turn([render_plan(solution_plan(task))]))
    return turns


def first_few(tasks: list[Task], limit: int | None) -> list[Task]:
    """A fixed sample that does not follow the file's order, which is often by category."""
    return sorted(tasks, key=lambda task: digest("sample", task.id))[:limit]


def read_tasks(source: str, key: str) -> list[Task]:
    """The tasks in a JSONL file, or those that a function named as `path.py:name` returns."""
    is_function = ":" in source and source.rpartition(":")[2].isidentifier()
    rows = _generate(source, key) if is_function else read_json_lines(Path(source))
    tasks = [_validate(place, row) for place, row in rows]
    if not tasks:
        raise UserError(
            f'{source}: holds no tasks. Add lines such as {{"goal": "...", "solution": ["..."]}}.'
        )
    return tasks


def _generate(source: str, key: str) -> Iterable[tuple[str, Any]]:
    function = plugins.load(source, key)
    try:
        return [(f"{source}, task {number}", row) for number, row in enumerate(function(), 1)]
    except Exception as error:
        place = plugins.place_of(error, source.rpartition(":")[0])
        raise UserError(f"{place}: `{key}` raised {describe(error)}") from None


def _validate(place: str, row: Any) -> Task:
    if isinstance(row, Task):
        row = row.model_dump(exclude={"history"})
    if not isinstance(row, dict):
        raise UserError(f'{place}: a task is an object such as {{"goal": "..."}}, one on each line.')
    for name in row:
        if name not in KEYS:
            hint = suggest(str(name), KEYS) or f" The keys are {', '.join(KEYS)}."
            raise UserError(f"{place}: unknown key `{name}`.{hint}")
    try:
        return Task(**{name: value for name, value in row.items() if value is not None}, place=place)
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("goal",):
            raise UserError(
                f"{place}: `goal` is missing or is not text. Say what the agent should do."
            ) from None
        raise UserError(f"{place}: `{'.'.join(map(str, first['loc']))}`: {first['msg']}.") from None


def _hold_out(tasks: list[Task], share: float, salt: str, at_least: int) -> tuple[list[Task], list[Task]]:
    """Split by content, so that copies stay together and neither the seed nor the order matters."""
    distinct = sorted({task.fingerprint for task in tasks}, key=lambda fingerprint: digest(salt, fingerprint))
    held = set(distinct[: min(max(at_least, round(len(distinct) * share)), len(distinct) - 1)])
    return [t for t in tasks if t.fingerprint not in held], [t for t in tasks if t.fingerprint in held]
