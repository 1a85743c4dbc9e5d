"""BFCL's single-turn categories. Nothing is executed: the environment only records the calls.

BFCL has no training split, so tasks are split here by function name. Figures on these splits are not
leaderboard scores.
"""

import json
from functools import cache
from typing import Any

from bfcl_data import entries, fraction, json_schema

HEADLINE = ("simple_python", "multiple", "live_simple")
OTHERS = ("parallel", "parallel_multiple", "live_multiple", "irrelevance")
OTHERS_KEPT = {"train": 40, "dev": 0, "test": 30}
"""Tasks kept from each of the other categories, so that a run fits on two cores."""


class Functions:
    def reset(self, functions: list[dict[str, Any]], expected: list[dict[str, Any]] | None = None) -> None:
        """Only the checker reads `expected`."""
        self._functions = functions
        self.calls: list[tuple[str, dict[str, Any]]] = []

    def begin_attempt(self) -> None:
        """An attempt is one whole reply, and replaces the one before."""
        self.calls = []

    def snapshot(self) -> dict[str, Any]:
        return {"calls": self.calls}

    def list_tools(self) -> list[dict[str, Any]]:
        return [
            {**function, "parameters": json_schema(function["parameters"]), "idempotent": True}
            for function in self._functions
        ]

    def call_tool(self, name: str, arguments: dict[str, Any]) -> None:
        self.calls.append((name, arguments))


def train() -> list[dict[str, Any]]:
    return _splits()["train"]


def dev() -> list[dict[str, Any]]:
    return _splits()["dev"]


def test() -> list[dict[str, Any]]:
    return _splits()["test"]


def headline() -> list[dict[str, Any]]:
    return [task for task in test() if "headline" in task["tags"]]


@cache
def _splits() -> dict[str, list[dict[str, Any]]]:
    """Every function name belongs to one split. A task that offers functions from two is dropped."""
    splits: dict[str, list[dict[str, Any]]] = {"train": [], "dev": [], "test": []}
    owner: dict[str, str] = {}
    # `multiple` goes first: its tasks offer several functions, which are best placed together.
    for category in ("multiple", "simple_python", "live_simple", *OTHERS):
        kept = dict.fromkeys(splits, 0)
        for entry in sorted(entries(category), key=lambda entry: fraction(entry["id"])):
            names = sorted(function["name"] for function in entry["function"])
            draw = fraction(names[0])
            sides = {owner[name] for name in names if name in owner}
            side = min(sides) if sides else "test" if draw < 0.4 else "dev" if draw < 0.46 else "train"
            if len(sides) > 1 or (category in OTHERS and kept[side] >= OTHERS_KEPT[side]):
                continue
            owner |= dict.fromkeys(names, side)
            kept[side] += 1
            splits[side].append(as_task(entry, category))
    return splits


def as_task(entry: dict[str, Any], category: str) -> dict[str, Any]:
    """A held-out task's solution serves only to name causes, and to be broken on purpose."""
    return {
        "id": entry["id"],
        "goal": "\n".join(message["content"] for message in entry["question"][0]),
        "setup": {"functions": entry["function"], "expected": entry["ground_truth"]},
        "solution": _solution(entry),
        "tags": [category, *(["headline"] if category in HEADLINE else [])],
    }


def _solution(entry: dict[str, Any]) -> list[str] | None:
    """The shortest accepted reply, or None where the ground truth contradicts the function's schema."""
    schemas = {function["name"]: function["parameters"] for function in entry["function"]}
    calls = []
    for expected in entry["ground_truth"]:
        [(name, accepted)] = expected.items()
        properties, required = schemas[name]["properties"], schemas[name]["required"]
        needed = {key for key, options in accepted.items() if "" not in options} | set(required)
        if not all(key in properties and accepted.get(key) for key in needed):
            return None
        arguments = (
            f"{k}={json.dumps(_first(accepted[k]), ensure_ascii=False)}" for k in properties if k in needed
        )
        calls.append(f"{name}({', '.join(arguments)})")
    return calls or ['cannot("no tool for that")']


def _first(options: list[Any]) -> Any:
    return _settled(next((option for option in options if option != ""), ""))


def _settled(value: Any) -> Any:
    """Inside a dict, each key has its own list of accepted values."""
    if isinstance(value, dict):
        listed = {key: options if isinstance(options, list) else [options] for key, options in value.items()}
        return {
            key: next((option for option in options if option != ""), "")
            for key, options in listed.items()
            if "" not in options
        }
    return [_settled(item) for item in value] if isinstance(value, list) else value
