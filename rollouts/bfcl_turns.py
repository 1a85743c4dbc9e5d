"""BFCL's `multi_turn_base` and `multi_turn_miss_param`: conversations over tools that really run.

BFCL's own executor evaluates model text and keeps instances in globals, so its classes are called directly.
Conversations are split by scenario. Figures on these splits are not leaderboard scores.
"""

import ast
import copy
import importlib
import json
import sys
from functools import cache
from typing import Any

from bfcl_data import entries, fraction, json_schema, lines, wheel

MODULES = {
    "GorillaFileSystem": "gorilla_file_system",
    "MathAPI": "math_api",
    "MessageAPI": "message_api",
    "TwitterAPI": "posting_api",
    "TicketAPI": "ticket_api",
    "TradingBot": "trading_bot",
    "TravelAPI": "travel_booking",
    "VehicleControlAPI": "vehicle_control",
}
BASE = "multi_turn_base"
PACKAGE = "bfcl_eval.eval_checker.multi_turn_eval.func_source_code"


class Services:
    def reset(self, services: dict[str, dict[str, Any]], expected: list[list[Any]] | None = None) -> None:
        """`services` has each class's first state. Only the checker reads `expected`."""
        self.services = {name: _class(name)() for name in services}
        for name, service in self.services.items():
            if hasattr(service, "_load_scenario"):
                service._load_scenario(copy.deepcopy(services[name]))
        self._owners = {tool["name"]: name for name in services for tool in _tools(name)}
        self._results: list[list[str]] = []

    @property
    def results(self) -> list[list[str]]:
        """By user turn, what each call returned, as the text that BFCL compares."""
        return self._results

    def begin_turn(self) -> None:
        self._results.append([])

    def snapshot(self) -> dict[str, Any]:
        return {"services": self.services}

    def list_tools(self) -> list[dict[str, Any]]:
        return [tool for name in sorted(self.services) for tool in _tools(name)]

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        try:
            result = getattr(self.services[self._owners[name]], name)(**copy.deepcopy(arguments))
        except Exception as error:
            self._results[-1].append(f"Error during execution: {error}")  # BFCL counts it as a call made.
            raise
        self._results[-1].append(json.dumps(result, default=str))
        if isinstance(result, dict) and "error" in result:
            raise ValueError(result["error"])
        return result


def train() -> list[dict[str, Any]]:
    return _split(0.0, 0.65)


def dev() -> list[dict[str, Any]]:
    return _split(0.65, 0.75)


def test() -> list[dict[str, Any]]:
    return _split(0.75, 1.0)


def miss_param() -> list[dict[str, Any]]:
    """Return all 200 conversations in which the user leaves out an argument, and gives it a turn later."""
    return _split(0.0, 1.0, "multi_turn_miss_param")


def miss_param_test() -> list[dict[str, Any]]:
    return _split(0.75, 1.0, "multi_turn_miss_param")


def _split(low: float, high: float, category: str = BASE) -> list[dict[str, Any]]:
    # Entries with the same number are one scenario in every category, so they share a split.
    chosen = (e for e in entries(category) if low <= fraction(e["id"].replace(category, BASE)) < high)
    return [task for entry in chosen if (task := as_task(entry, whole=category != BASE))]


def as_task(entry: dict[str, Any], whole: bool = False) -> dict[str, Any] | None:
    """Return the whole conversation, or else the turns before the first that expects no call."""
    services = {name: entry["initial_config"].get(name, {}) for name in entry["involved_classes"]}
    parameters = {t["name"]: t["parameters"]["properties"] for name in services for t in _tools(name)}
    expected, turns = [], []
    for messages, solution in zip(entry["question"], entry["ground_truth"], strict=True):
        if not (solution or whole):
            break
        expected.append([_by_name(call, parameters) for call in solution])
        turns.append({"goal": "\n".join(message["content"] for message in messages), "solution": solution})
    setup = {"services": services, "expected": expected}
    return {"id": entry["id"], **turns[0], "followups": turns[1:], "setup": setup} if turns else None


def _by_name(text: str, parameters: dict[str, dict[str, Any]]) -> list[Any]:
    """A call's tool and its arguments, some of which the data gives by position."""
    call: Any = ast.parse(text, mode="eval").body
    nodes = dict(zip(parameters[call.func.id], call.args, strict=False)) | {
        k.arg: k.value for k in call.keywords
    }
    return [call.func.id, {name: ast.literal_eval(node) for name, node in nodes.items()}]


@cache
def _class(name: str) -> type:
    if (path := str(wheel())) not in sys.path:
        sys.path.append(path)
    return getattr(importlib.import_module(f"{PACKAGE}.{MODULES[name]}"), name)


@cache
def _tools(name: str) -> list[dict[str, Any]]:
    """None is marked read-only, since some reads draw random numbers. All may be run again: `cd` must be."""
    return [
        {
            "name": tool["name"],
            "description": tool["description"].rpartition("Tool description: ")[2],
            "parameters": json_schema(tool["parameters"]),
            "idempotent": True,
        }
        for tool in lines(f"multi_turn_func_doc/{MODULES[name]}.json")
    ]
