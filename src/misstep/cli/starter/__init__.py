"""The project that `misstep init` writes."""

import json
import random
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from misstep.core.errors import UserError
from misstep.core.files import write_text

MEMBERS = ["Ana", "Ben", "Eva", "Ian", "Kim", "Leo", "Mary", "Tom"]
TITLES = ["Dune", "Emma", "Hamlet", "Dracula", "Ulysses", "Beloved", "Ivanhoe", "Rebecca"]
WORDINGS = {
    "lend_book": [
        "Lend {title} to {name}.",
        "{name} wants to borrow {title}.",
        "Check out {title} for {name}.",
    ],
    "return_book": [
        "{name} brought back {title}.",
        "Return {title} for {name}.",
        "{name} is done with {title}.",
    ],
    "reserve_book": [
        "Reserve {title} for {name}.",
        "{name} wants a hold on {title}.",
        "Keep {title} for {name}.",
    ],
}
TASKS = 100
FROM_LOGS = """logs: logs.jsonl

# The model that wrote the logs, with its prices for a million tokens. Evaluation replays it for nothing.
roles:
  large_planner: {model: my-large-model, logs: logs.jsonl, input_price: 3.0, output_price: 15.0}
"""


class Request(NamedTuple):
    goal: str
    setup: dict[str, Any]
    tool: str
    name: str
    title: str


def write_starter(folder: Path, from_logs: bool = False) -> list[Path]:
    tools, config = (
        files(__name__).joinpath(n).read_text(encoding="utf-8") for n in ("tools.py", "config.yaml")
    )
    name, rows = (
        ("logs.jsonl", map(_log, _requests())) if from_logs else ("tasks.jsonl", map(_task, _requests()))
    )
    contents = {
        "tools.py": tools,
        name: "".join(json.dumps(row) + "\n" for row in rows),
        "config.yaml": config.replace("tasks: tasks.jsonl\n", FROM_LOGS) if from_logs else config,
    }
    for name in contents:
        if (folder / name).exists():
            raise UserError(f"{folder / name} already exists. Give a new folder.")
    for name, text in contents.items():
        write_text(folder / name, text)
    return [folder / name for name in contents]


def _requests() -> Iterator[Request]:
    requests = [(tool, name, title) for tool in WORDINGS for name in MEMBERS for title in TITLES]
    rng = random.Random(0)
    for tool, name, title in rng.sample(requests, TASKS):
        goal = rng.choice(WORDINGS[tool]).format(name=name, title=title)
        yield Request(goal, {"loans": {title: name} if tool == "return_book" else {}}, tool, name, title)


def _task(request: Request) -> dict[str, Any]:
    goal, setup, tool, name, title = request
    solution = [f'find_member(name="{name}")', f'{tool}(member=$1.id, title="{title}")']
    return {"goal": goal, "setup": setup, "solution": solution, "tags": [tool]}


def _log(request: Request) -> dict[str, Any]:
    """Write a made-up log of a model that solves the request, as an OpenAI chat."""
    goal, setup, tool, name, title = request
    member = MEMBERS.index(name) + 1
    messages: list[dict[str, Any]] = [{"role": "user", "content": goal}]
    for called, arguments, result in (
        ("find_member", {"name": name}, {"id": member}),
        (tool, {"member": member, "title": title}, None),
    ):
        call = {
            "id": called,
            "type": "function",
            "function": {"name": called, "arguments": json.dumps(arguments)},
        }
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": called, "content": json.dumps(result)})
    return {
        "messages": [*messages, {"role": "assistant", "content": "Done."}],
        "setup": setup,
        "success": True,
    }
