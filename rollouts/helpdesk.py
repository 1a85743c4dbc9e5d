"""A help desk over a real SQLite database, and 160 tasks with solutions."""

import random
import sqlite3
from collections.abc import Iterator
from typing import Any, Literal, TypedDict

from misstep import tool

SCHEMA = """
pragma foreign_keys = on;
create table agents (id integer primary key, name text unique not null);
create table tickets (
    id integer primary key,
    subject text unique not null,
    status text not null default 'open',
    priority text not null default 'normal',
    agent integer references agents
);
create table labels (ticket integer references tickets, label text, primary key (ticket, label));
"""
AGENTS = ["Omar", "Priya", "Jonas", "Mei", "Carlos", "Sofia", "Noah", "Ines"]
SUBJECTS = [
    "printer",
    "laptop",
    "wifi",
    "badge",
    "monitor",
    "email",
    "payroll",
    "phone",
    "backup",
    "keyboard",
]
LABELS = ["hardware", "billing", "network", "security", "duplicate", "vip"]
WORDINGS = {
    "assign_ticket": ["give it to {}", "assign it to {}", "have {} take it", "hand it over to {}"],
    "set_priority": ["set its priority to {}", "make it {} priority", "treat it as {} priority"],
    "add_label": ["label it {}", "tag it as {}", "put the {} label on it"],
    "close_ticket": ["close it", "mark it resolved", "it is fixed, so close it"],
    "reopen_ticket": ["reopen it", "open it again", "it is back, so reopen it"],
}
OPENINGS = ["About the {} ticket: {}.", "Find the {} ticket and {}.", "The {} ticket: please {}."]


class Ticket(TypedDict):
    id: int
    status: str


class Helpdesk:
    def reset(self, subjects: list[str], closed: list[str] | None = None) -> None:
        self._db = sqlite3.connect(":memory:", isolation_level=None)
        self._db.executescript(SCHEMA)
        self._db.executemany("insert into agents values (?, ?)", enumerate(AGENTS, 11))
        rows = [
            (n, own, "closed" if own in (closed or []) else "open") for n, own in enumerate(subjects, 101)
        ]
        self._db.executemany("insert into tickets (id, subject, status) values (?, ?, ?)", rows)

    def snapshot(self) -> dict[str, Any]:
        """By key, so that a new row does not seem to move the others."""
        tickets = self._db.execute("select id, status, priority, agent from tickets")
        labels = self._db.execute("select ticket || ' ' || label, 1 from labels")
        return {"tickets": {number: rest for number, *rest in tickets}, "labels": dict(labels)}

    def close(self) -> None:
        self._db.close()

    @tool(read_only=True)
    def find_ticket(self, subject: str) -> Ticket:
        """Look up a ticket."""
        number, status = self._one("select id, status from tickets where subject = ?", subject, "ticket")
        return {"id": number, "status": status}

    @tool(read_only=True)
    def find_agent(self, name: str) -> dict[str, int]:
        """Look up a support agent."""
        return {"id": self._one("select id from agents where name = ?", name, "agent")[0]}

    def assign_ticket(self, ticket: int, agent: int) -> None:
        """Give an open ticket to an agent."""
        self._one("select id from agents where id = ?", agent, "agent")
        self._db.execute("update tickets set agent = ? where id = ?", (agent, self._having(ticket, "open")))

    def set_priority(self, ticket: int, level: Literal["low", "normal", "high", "urgent"]) -> None:
        """Change an open ticket's priority."""
        self._db.execute(
            "update tickets set priority = ? where id = ?", (level, self._having(ticket, "open"))
        )

    def add_label(self, ticket: int, label: str) -> None:
        """Put a label on an open ticket."""
        self._db.execute("insert or ignore into labels values (?, ?)", (self._having(ticket, "open"), label))

    def close_ticket(self, ticket: int) -> None:
        """Close a ticket."""
        self._db.execute("update tickets set status = 'closed' where id = ?", [self._having(ticket, "open")])

    def reopen_ticket(self, ticket: int) -> None:
        """Open a closed ticket again."""
        self._db.execute("update tickets set status = 'open' where id = ?", [self._having(ticket, "closed")])

    def _having(self, ticket: int, status: str) -> int:
        if (now := self._one("select status from tickets where id = ?", ticket, "ticket")[0]) != status:
            raise ValueError(f"ticket {ticket} is {now}")
        return ticket

    def _one(self, query: str, value: object, what: str) -> Any:
        if row := self._db.execute(query, [value]).fetchone():
            return row
        raise ValueError(f"there is no {what} {value}")


def tasks() -> Iterator[dict[str, Any]]:
    """One to three requests each. No two have the same goal."""
    rng, goals = random.Random(0), set()
    while len(goals) < 160:
        task = _task(rng)
        if task["goal"] not in goals:
            goals.add(task["goal"])
            yield task


def _task(rng: random.Random) -> dict[str, Any]:
    subjects = rng.sample(SUBJECTS, 4)
    subject, tools = rng.choice(subjects), rng.sample(list(WORDINGS), rng.choice([1, 2, 2, 3]))
    if "reopen_ticket" in tools:
        tools = ["reopen_ticket", *(name for name in tools if name not in ("reopen_ticket", "close_ticket"))]
    tools.sort(key=lambda name: name == "close_ticket")
    options = {"assign_ticket": AGENTS, "set_priority": ["low", "high", "urgent"], "add_label": LABELS}
    requests, solution = [], [f'find_ticket("{subject}")']
    for name in tools:
        value = rng.choice(options.get(name, [""]))
        requests.append(rng.choice(WORDINGS[name]).format(value))
        if name == "assign_ticket":
            solution += [f'find_agent("{value}")', f"assign_ticket($1.id, ${len(solution) + 1}.id)"]
        else:
            solution.append(f'{name}($1.id, "{value}")' if value else f"{name}($1.id)")
    listed = " and ".join(filter(None, [", ".join(requests[:-1]), requests[-1]]))
    return {
        "goal": rng.choice(OPENINGS).format(subject, listed),
        "setup": {"subjects": subjects, "closed": [subject] * ("reopen_ticket" in tools)},
        "solution": solution,
        "tags": [f"{len(tools)} requests"],
    }
