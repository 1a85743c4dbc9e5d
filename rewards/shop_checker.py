"""The shop's checker: one milestone for each request, and one for leaving the rest alone."""

from typing import Any

from misstep import Cannot, Task

CHANGES: dict[str, tuple[str, Any]] = {
    "ship": ("city", None),
    "redeem": ("coupon", None),
    "points": ("points", None),
    "upgrade": ("speed", "express"),
    "downgrade": ("speed", "standard"),
    "cancel": ("cancelled", True),
    "restore": ("cancelled", False),
    "subscribe": ("subscribed", True),
    "unsubscribe": ("subscribed", False),
}
"""By kind of request: the field that it changes and, unless the request says, to what."""


def check(task: Task, env: Any, answer: Any) -> dict[str, bool]:
    fresh = type(env)()
    fresh.reset(**task.setup)
    before, now = _facts(fresh), _facts(env)
    name, requests = task.setup["ticket"]["name"], task.setup["ticket"]["requests"]
    declined = isinstance(answer, Cannot)
    if requests[0][0] == "unsupported":
        return {"decline": declined, "no other change": now == before}

    wanted = {f"{kind} {value or ''}".strip(): _fact(name, kind, value) for kind, value in requests}
    milestones = {request: now.get(key) == value for request, (key, value) in wanted.items()}
    # Declining a shipped order is right only once the shop has refused: before that it is a guess.
    if declined and env.refused and before[name, "shipped"]:
        milestones = {"decline": True}
    elif declined:
        milestones["decline"] = False
    allowed = dict(wanted.values())
    milestones["no other change"] = all(
        now.get(key) == before.get(key)
        or (key in allowed and now.get(key) in (allowed[key], None))  # None: the old coupon is off.
        for key in now.keys() | before.keys()
    )
    return milestones


def passes(task: Task, env: Any, answer: Any) -> bool:
    """The same check, as most users have it: with no word of what is missing."""
    return all(check(task, env, answer).values())


def _fact(name: str, kind: str, value: Any) -> tuple[tuple[str, ...], Any]:
    if kind in ("add", "remove"):
        return (name, "has", value), True if kind == "add" else None
    field, fixed = CHANGES[kind]
    return (name, field), value if fixed is None else fixed


def _facts(shop: Any) -> dict[tuple[str, ...], Any]:
    facts: dict[tuple[str, ...], Any] = {}
    for record in [*shop.users.values(), *shop.orders.values()]:
        facts |= {(record["name"], k): v for k, v in record.items() if k not in ("items", "locked")}
        facts |= {(record["name"], "has", item): True for item in record.get("items", [])}
    return facts
