"""Procedural tasks for the shop, of two to six steps.

Dev and test tasks each have their own wordings and their own combinations of requests, which training
never sees. A task's `ticket` holds the requests, for the checker in rewards/shop_checker.py; no role sees it.
"""

import itertools
import json
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

from shop_wordings import OPENINGS, WORDINGS

NAMES = [
    "Ana",
    "Ben",
    "Carl",
    "Dan",
    "Eva",
    "Fred",
    "Grace",
    "Hans",
    "Ian",
    "Jane",
    "Kim",
    "Leo",
    "Mary",
    "Tom",
]
ITEMS = ["mug", "lamp", "pen", "hat", "book", "chair", "clock", "towel", "bag", "ball", "rug", "fan", "belt"]
CITIES = ["Rome", "Paris", "Berlin", "Madrid", "Tokyo", "Dublin", "Vienna", "Boston", "Cairo", "Sydney"]
CODES = ["SAVE", "FREE", "GOLD", "STAR", "BEST", "PLUS", "TOP", "WIN"]
VALUES: dict[str, list[Any]] = {"add": ITEMS, "remove": ITEMS, "ship": CITIES, "redeem": CODES}
VALUES["points"] = list(range(10, 100, 5))
KINDS = [kind for kind in WORDINGS if kind != "unsupported"]
"""The kinds of request, each named after the tool that meets it."""
ON_ACCOUNT = {"subscribe", "unsubscribe", "points"}
OPPOSITES = [{"upgrade", "downgrade"}, {"subscribe", "unsubscribe"}]
PARTS = {"train": slice(0, -4), "dev": slice(-4, -2), "test": slice(-2, None)}
SOLUTIONS = 24


def train() -> Iterator[dict[str, Any]]:
    """600 tasks. A few keep their solutions, chosen as a user would: to show each kind of request."""
    shown: Counter[str] = Counter()
    kept = 0
    for task in generate("train", 600):
        kinds = [kind for kind, _ in task["setup"]["ticket"]["requests"]]
        if "solution" in task and kept < SOLUTIONS and any(shown[kind] < 3 for kind in kinds):
            shown.update(kinds)
            kept += 1
            yield task
        else:
            yield _unsolved(task)


def dev() -> Iterator[dict[str, Any]]:
    return generate("dev", 100)


def test() -> Iterator[dict[str, Any]]:
    """Their solutions serve only to name causes, and to be broken on purpose."""
    return generate("test", 400)


def generate(split: str, count: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(f"shop {split}")
    by_size = {size: combinations(split, size) for size in (1, 2, 3)}
    goals: set[str] = set()
    while len(goals) < count:
        kinds = list(rng.choice(by_size[rng.choices([1, 2, 3], [3, 5, 2])[0]]))
        rng.shuffle(kinds)
        chance = rng.random()
        task = _task(
            ["unsupported"] if chance < 0.05 else kinds,
            shipped=0.05 <= chance < 0.11 and not ON_ACCOUNT.intersection(kinds),
            part=PARTS[split],
            rng=rng,
        )
        if task["goal"] not in goals and len(task.get("solution", [])) <= 6:
            goals.add(task["goal"])
            yield {"id": f"{split}-{len(goals)}", **task}


def combinations(split: str, size: int) -> list[tuple[str, ...]]:
    """The sets of requests that a split may use. Single requests are common to all splits."""
    sensible = [
        kinds
        for kinds in itertools.combinations(KINDS, size)
        if not any(pair <= set(kinds) for pair in OPPOSITES)
        if "cancel" not in kinds or set(kinds) - ON_ACCOUNT == {"cancel"}
    ]
    random.Random("shop combinations").shuffle(sensible)
    share = {"test": [0, 1], "dev": [2], "train": [3, 4, 5, 6, 7]}[split]
    return [kinds for index, kinds in enumerate(sensible) if size == 1 or index % 8 in share]


def _task(kinds: list[str], shipped: bool, part: slice, rng: random.Random) -> dict[str, Any]:
    name, other = rng.sample(NAMES, 2)
    owned, spare, wanted = rng.sample(ITEMS, 3)
    values = {kind: rng.choice(VALUES[kind]) for kind in kinds if kind in VALUES}
    values |= {kind: item for kind, item in (("add", wanted), ("remove", owned)) if kind in kinds}
    customer = {
        "name": name,
        "items": [owned, spare],
        "speed": "express" if "downgrade" in kinds else "standard",
        "coupon": "OLD" if rng.random() < 0.15 else None,
        "cancelled": "restore" in kinds,
        "subscribed": "unsubscribe" in kinds,
        "shipped": shipped,
    }
    *first, last = (rng.choice(WORDINGS[kind][part]).format(values.get(kind)) for kind in kinds)
    requests = f"{', '.join(first)} and {last}" if first else last
    task = {
        "goal": f"{rng.choice(OPENINGS[part]).format(name)} {requests}.",
        "setup": {
            "customers": rng.sample([customer, {"name": other, "items": [spare]}], 2),
            "ticket": {"name": name, "requests": [[kind, values.get(kind)] for kind in kinds]},
        },
        "tags": ["impossible" if shipped or kinds == ["unsupported"] else f"{len(kinds)}_requests"],
    }
    # That an order has shipped shows only as an error, and a solution has none.
    return task if shipped else task | {"solution": _solution(kinds, values, customer)}


def _solution(kinds: list[str], values: dict[str, Any], customer: dict[str, Any]) -> list[str]:
    if kinds == ["unsupported"]:
        return ['cannot("no tool for that")']
    calls: list[str] = []
    found: dict[str, str] = {}
    for kind in kinds:
        record = "user" if kind in ON_ACCOUNT else "order"
        if record not in found:
            calls.append(f'find_{record}("{customer["name"]}")')
            found[record] = f"${len(calls)}"
            if record == "order":
                calls.append(f"unlock({found[record]})")
        if kind == "redeem" and customer["coupon"]:
            calls.append(f"remove_coupon({found[record]})")
        calls.append(f"{kind}({found[record]}{', ' + json.dumps(values[kind]) if kind in values else ''})")
    return calls


def _unsolved(task: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in task.items() if key != "solution"}
