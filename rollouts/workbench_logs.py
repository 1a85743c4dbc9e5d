"""WorkBench as a user with only logs has it: five models' runs, and test tasks that hold no gold call."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from typing import Any

import workbench
from workbench_office import makers_tools

MODELS = ("gpt-4", "claude-2", "mistral-8x7B", "gpt-3.5", "llama2-70b")
LEFT_OUT = 14
Rows = list[dict[str, Any]]


def logs() -> Rows:
    """Return every model's runs of the tasks that are not test tasks, with GPT-4's first."""
    return _logs_without(frozenset(task["goal"] for task in test()))


@cache
def gpt4() -> Rows:
    """Return GPT-4's run of every task, with the task's own toolkits. Only the replay reads these."""
    return [*_logs(workbench.runs("gpt-4", ["domains"]), workbench.tasks())]


def test() -> Rows:
    return [*map(_bare, workbench.test())]


def new_templates() -> Rows:
    """Return all the tasks of 14 templates, which a hash chooses."""
    templates = workbench.templates()
    chosen = sorted({*templates.values()}, key=lambda text: hashlib.sha1(text.encode()).digest())[:LEFT_OUT]
    return [_bare(task) for task in workbench.tasks() if templates[task["goal"]] in chosen]


def logs_of_other_templates() -> Rows:
    return _logs_without(frozenset(task["goal"] for task in [*test(), *new_templates()]))


@cache
def _logs_without(goals: frozenset[str]) -> Rows:
    wanted = [task for task in workbench.tasks() if task["goal"] not in goals]
    return [*_logs(chain.from_iterable(map(workbench.runs, MODELS)), wanted)]


def _logs(runs: Iterable[dict[str, str]], tasks: Rows) -> Iterator[dict[str, Any]]:
    """Add the tools, which say what each task offers, and are most of what a request costs."""
    offered = {task["goal"]: task["tools"] for task in tasks}
    for log in workbench.chats(runs, tasks):
        yield log | {"tools": [*map(_schema, offered[log["messages"][0]["content"]])]}


@cache
def _schema(name: str) -> dict[str, Any]:
    tool, _ = makers_tools()[name]
    return {"name": name, "description": tool.description, "parameters": {"properties": tool.args}}


def _bare(task: dict[str, Any]) -> dict[str, Any]:
    return {key: task[key] for key in ("id", "goal", "tools", "tags")}
