"""WorkBench's rule: every table must end as the gold writes leave it. A test holds it to the makers' own.

As in theirs, the order of rows and their index labels count, and case counts only in three columns.
"""

import json
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from misstep import Task, plugins

CASE_SENSITIVE = {"status", "list_name", "board"}


def check(task: Task, env: Any, answer: Any) -> bool:
    gold = task.setup["gold"] if task.setup else _gold_by_goal()[task.goal]
    expected = _expected(type(env), json.dumps(gold))
    return all(_same(rows, expected[toolkit]) for toolkit, rows in env.tables.items())


@cache
def _gold_by_goal() -> dict[str, Any]:
    """A task that was made from a log has no `setup`, so only this checker ever sees its gold."""
    tasks = plugins.load(f"{Path(__file__).resolve().parents[1]}/rollouts/workbench.py:tasks", "checker")
    return {task["goal"]: task["setup"]["gold"] for task in tasks()}


@lru_cache(maxsize=1024)
def _expected(factory: type, gold: str) -> dict[str, Any]:
    office = factory()
    office.reset()
    first = dict(office.tables)
    for name, arguments in json.loads(gold):
        with suppress(Exception):  # The makers pass over a call that raises.
            getattr(office, name).func(**arguments)
    # Unchanged rows are shared with the first tables, or this cache would hold hundreds of megabytes.
    return {toolkit: _shared(rows, first[toolkit]) for toolkit, rows in office.tables.items()}


def _shared(rows: list[Any], first: list[Any]) -> list[Any]:
    if rows is first:
        return rows
    by_label = {pair[0]: pair for pair in first}
    return [by_label[pair[0]] if by_label.get(pair[0]) == pair else pair for pair in rows]


def _same(rows: list[Any], expected: list[Any]) -> bool:
    return rows is expected or (
        len(rows) == len(expected)
        and all(a == b or _folded(*a) == _folded(*b) for a, b in zip(rows, expected, strict=True))
    )


def _folded(label: int, row: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """Lower a row's case as pandas does, which blanks whatever is not text."""
    return label, {
        column: cell if column in CASE_SENSITIVE else cell.lower() if isinstance(cell, str) else None
        for column, cell in row.items()
    }
