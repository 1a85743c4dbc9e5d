"""WorkBench's 690 tasks, split by a hash of the query, and GPT-4's published runs of the training tasks.

The benchmark has no training set of its own. Training and test tasks share templates.
"""

import ast
import csv
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from workbench_office import DIRECTORY, Office, makers_tools
from workbench_source import checkout

from misstep import Task, plugins
from misstep.core.values import as_data, as_json

DEV_TASKS = 48
CHECKER = f"{Path(__file__).resolve().parents[1]}/rewards/workbench_checker.py:check"


def train() -> list[dict[str, Any]]:
    return _not_test()[DEV_TASKS:]


def dev() -> list[dict[str, Any]]:
    return _not_test()[:DEV_TASKS]


def test() -> list[dict[str, Any]]:
    return [task for task in tasks() if _hash(task) % 5 == 0]


def tasks() -> list[dict[str, Any]]:
    return [
        _as_task(row, path.stem.removesuffix("_queries_and_answers"), number)
        for path in _task_files()
        for number, row in enumerate(_read(path))
    ]


def templates() -> dict[str, str]:
    """Return the template that each goal was made from."""
    return {row["query"]: row["base_template"] for path in _task_files() for row in _read(path)}


def logs() -> Iterator[dict[str, Any]]:
    """Yield GPT-4's runs of the training tasks, less those that ended at a call that was not parsed.

    The makers' runner took that call for the answer. Such a run passes wherever nothing is to be changed.
    """
    return (log for log in chats(runs(), train()) if '"action_input"' not in log["messages"][-1]["content"])


def runs(model: str = "gpt-4", ways: Sequence[str] = ("domains", "all")) -> Iterator[dict[str, str]]:
    """Yield a model's published runs. `offered` is `domains` for the task's toolkits, or `all`."""
    for offered in ways:
        for path in sorted((checkout() / "data/results").glob(f"*/{model}_{offered}_*.csv")):
            yield from (row | {"offered": offered} for row in _read(path))


def chats(published: Iterable[dict[str, str]], wanted: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the runs of these tasks as labelled OpenAI chat logs, with results from replaying the calls."""
    check, by_goal = plugins.load(CHECKER, "checker"), {task["goal"]: Task(**task) for task in wanted}
    for run in published:
        if not (task := by_goal.get(run["query"])):
            continue
        try:
            made, reply = (
                calls_in(run["function_calls"]),
                None if run["error"] else _reply(run["full_response"]),
            )
        except (SyntaxError, ValueError):  # A few of the weaker models' runs have unescaped quotes.
            continue
        office = Office()
        office.reset()
        messages: list[dict[str, Any]] = [{"role": "user", "content": task.goal}]
        for number, (name, arguments) in enumerate(made, 1):
            function = {"name": name, "arguments": as_json(arguments)}
            call = {"id": f"call_{number}", "type": "function", "function": function}
            messages += [
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": replay(office, name, arguments)},
            ]
        if reply is not None:
            messages.append({"role": "assistant", "content": reply})
        success = not run["error"] and check(task, office, None)
        yield {"id": f"{task.id}-{run['offered']}", "messages": messages, "success": success}


def calls_in(cell: str) -> list[list[Any]]:
    """Parse the makers' list of `toolkit.tool.func(...)` texts into names and arguments."""
    # They write line breaks into a call's text unescaped.
    calls = (ast.parse(text.replace("\n", "\\n"), mode="eval").body for text in ast.literal_eval(cell))
    return [
        [ast.unparse(call.func.value), {word.arg: ast.literal_eval(word.value) for word in call.keywords}]
        for call in calls
    ]


def replay(office: Office, name: str, arguments: dict[str, Any]) -> str:
    """Make a call as the makers' grader does, and return the text of a tool message."""
    try:
        result = as_data(getattr(office, name).func(**arguments))
    except Exception as error:
        return f"Error: {error}"
    return result if isinstance(result, str) else as_json(result)


def _task_files() -> list[Path]:
    return sorted((checkout() / "data/processed/queries_and_answers").glob("*.csv"))


def _as_task(row: dict[str, str], domain: str, number: int) -> dict[str, Any]:
    # The makers' runner does not know its own label `crm`, so its `domains` runs lacked that toolkit.
    labels = ast.literal_eval(row["domains"])
    toolkits = {DIRECTORY, *("customer_relationship_manager" if name == "crm" else name for name in labels)}
    gold = calls_in(row["answer"])
    return {
        "id": f"{domain}-{number}",
        "goal": row["query"],
        "solution": [
            f"{name}({', '.join(f'{key}={json.dumps(value)}' for key, value in arguments.items())})"
            for name, arguments in gold
        ],
        "tools": [name for name in makers_tools() if name.partition(".")[0] in toolkits],
        "tags": [domain],
        "setup": {"gold": gold},
    }


def _not_test() -> list[dict[str, Any]]:
    return sorted((task for task in tasks() if _hash(task) % 5), key=_hash)


def _hash(task: dict[str, Any]) -> int:
    return int(hashlib.sha1(task["goal"].encode()).hexdigest(), 16)


def _reply(response: str) -> str:
    """Take `output` from a printed dict whose other values are not literals."""
    printed = ast.parse(response, mode="eval").body
    fields = {key.value: value for key, value in zip(printed.keys, printed.values, strict=True)}
    reply = ast.literal_eval(fields["output"])
    return reply if isinstance(reply, str) else as_json(reply)


def _read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
