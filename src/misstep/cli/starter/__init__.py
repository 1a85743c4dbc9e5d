"""The project that `misstep init` writes."""

import json
import random
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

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


def write_starter(folder: Path) -> list[Path]:
    contents = {
        "tools.py": files(__name__).joinpath("tools.py").read_text(encoding="utf-8"),
        "tasks.jsonl": "".join(json.dumps(task) + "\n" for task in _tasks()),
        "config.yaml": files(__name__).joinpath("config.yaml").read_text(encoding="utf-8"),
    }
    for name in contents:
        if (folder / name).exists():
            raise UserError(f"{folder / name} already exists. Give a new folder.")
    for name, text in contents.items():
        write_text(folder / name, text)
    return [folder / name for name in contents]


def _tasks() -> Iterator[dict[str, Any]]:
    requests = [(tool, name, title) for tool in WORDINGS for name in MEMBERS for title in TITLES]
    rng = random.Random(0)
    for tool, name, title in rng.sample(requests, TASKS):
        yield {
            "goal": rng.choice(WORDINGS[tool]).format(name=name, title=title),
            "setup": {"loans": {title: name} if tool == "return_book" else {}},
            "solution": [f'find_member(name="{name}")', f'{tool}(member=$1.id, title="{title}")'],
            "tags": [tool],
        }
