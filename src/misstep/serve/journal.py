"""Jobs on Huey's queue and store, in SQLite or Redis.

Huey forgets a task once a worker takes it, so the queue only says where to look. What is true of a job is a
set of entries that are each written once, atomically. A worker that dies or stalls can then undo nothing.

    job        what was submitted          lease/N    until when the Nth worker to take it holds it
    turn/KEY   a model's reply             halt/N     the Nth time that it stopped, to ask or for good
    begun/N/T  try T of call N is starting answer/N   a person's answer to halt N
    seen/N     what came of call N         sent/N     halt N's webhook needs no more tries
    cancel                                 outage/N, tried/N/T   failures so far
    tools      whose job it is             attempt/N  the Nth attempt has begun
"""

import json
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from huey.constants import EmptyData
from huey.storage import RedisStorage, SqliteStorage
from pydantic import BaseModel, ConfigDict, Field

from misstep.core.errors import UserError, describe
from misstep.core.extras import require
from misstep.core.files import check_version, make_private
from misstep.types.protocols import Unavailable

VERSION = 1
WAITING = "waiting"


class Submission(BaseModel):
    model_config = ConfigDict(extra="forbid")

    goal: str = Field(pattern=r"\S")
    system: str = ""
    setup: dict[str, Any] = {}
    tags: list[str] = []
    webhook: str | None = None


class Answer(BaseModel):
    """A person gives `advice` to a stuck agent, or says whether a call that was in flight `happened`."""

    model_config = ConfigDict(extra="forbid")

    advice: str | None = None
    happened: bool | None = None
    result: Any = None


class Journal:
    def __init__(self, place: str, tools: str = "") -> None:
        """Open the journal at `place`, which is a file or a redis:// URL.

        `tools` names whose jobs these are. Each name has a queue of its own, and sees no other's jobs.
        """
        self._tools = tools
        try:
            names = ("misstep", "misstepopen", f"misstep{tools}", f"misstepopen{tools}")
            self._entries, self._unowned, self._queue, self._open = (_storage(name, place) for name in names)
            self.add("", "version", VERSION)
            check_version("`serve.jobs`", self.get("", "version"), VERSION)
        except (Unavailable, OSError, sqlite3.Error) as error:
            raise UserError(
                f"`serve.jobs` cannot be opened ({error}). Check the path or the server."
            ) from None

    def add(self, job: str, name: str, value: Any = True) -> bool:
        """Write an entry unless it is already there, and return whether this call wrote it."""
        with _explained():
            return bool(self._entries.put_if_empty(f"{job}/{name}", json.dumps(value).encode()))

    def get(self, job: str, name: str) -> Any:
        with _explained():
            data = self._entries.peek_data(f"{job}/{name}")
        return None if data is EmptyData else json.loads(bytes(data))

    def series(self, job: str, name: str) -> list[Any]:
        return list(
            takewhile(lambda entry: entry is not None, (self.get(job, f"{name}/{n}") for n in count()))
        )

    def has(self, job: str) -> bool:
        return self.get(job, "job") is not None and self.get(job, "tools") in (None, self._tools)

    def submit(self, asked: Submission) -> str:
        job = f"job_{secrets.token_hex(12)}"
        self.add(job, "job", asked.model_dump() | {"created": int(time.time())})
        if self._tools:
            self.add(job, "tools", self._tools)
        self._wake(job)
        return job

    def cancel(self, job: str) -> None:
        if self.view(job)["state"] in ("queued", "running", WAITING):
            self.add(job, "cancel")
            self._wake(job)

    def answer(self, job: str, given: Answer) -> bool:
        halts = self.series(job, "halt")
        if not halts or halts[-1]["state"] != WAITING or self.get(job, "cancel"):
            return False
        if "call" in halts[-1] and given.happened is None:
            raise UserError("Say whether the call took effect: `happened`, with its `result` if it has one.")
        if "call" not in halts[-1] and given.advice is None:
            raise UserError("Give `advice`. Empty advice ends the job as it stands.")
        is_first = self.add(job, f"answer/{len(halts) - 1}", given.model_dump())
        self._wake(job)
        return is_first

    def view(self, job: str) -> dict[str, Any]:
        asked, halts = self.get(job, "job"), self.series(job, "halt")
        state = "running" if self.get(job, "lease/0") else "queued"
        shown = {"state": state} if self.is_due(job, halts) else halts[-1]
        return {"id": job, "goal": asked["goal"], "created": asked["created"]} | shown

    def is_due(self, job: str, halts: list[Any]) -> bool:
        """Return whether the agent has more to do on this job."""
        if not halts or halts[-1]["state"] != WAITING:
            return not halts
        return bool(self.get(job, "cancel") or self.get(job, f"answer/{len(halts) - 1}"))

    def take(self, seconds: float) -> tuple[str, int] | None:
        """Lease a queued job that no live worker holds, and return it with the number of the lease."""
        while True:
            with _explained():
                data = self._queue.dequeue()
            if not data:
                return None
            leases = self.series(job := bytes(data).decode(), "lease")
            is_free = not leases or leases[-1] < time.time()
            if is_free and self.add(job, f"lease/{len(leases)}", time.time() + seconds):
                return job, len(leases)

    def hold(self, job: str, lease: int, seconds: float) -> None:
        with _explained():
            self._entries.put_data(f"{job}/lease/{lease}", json.dumps(time.time() + seconds).encode())

    def close(self, job: str) -> None:
        with _explained():
            self._open.delete_data(job)
        if self.is_due(job, self.series(job, "halt")):  # An answer came just now.
            self._wake(job)

    def sweep(self) -> None:
        """Queue again each open job that nobody holds."""
        with _explained():
            for job in _keys(self._unowned) if self._tools else ():  # Version 1 did not say whose a job was.
                self.add(job, "tools", self._tools)
                if self.has(job):
                    self._wake(job)
                    self._unowned.delete_data(job)
            for job in () if self._queue.queue_size() else _keys(self._open):
                leases = self.series(job, "lease")
                if not leases or leases[-1] < time.time():
                    self._queue.enqueue(job.encode())

    def steps(self, job: str) -> list[dict[str, Any]]:
        """Return the calls that were begun, as far as the journal knows what came of them."""
        begun = takewhile(bool, (self.get(job, f"begun/{number}/0") for number in count()))
        unknown = {"status": "unknown", "result": None, "error": "it was begun, and its end is not on record"}
        seen = ((call, self.get(job, f"seen/{number}") or unknown) for number, call in enumerate(begun))
        return [
            {
                "number": number,
                **(call if isinstance(call, dict) else {}),
                **{key: end[key] for key in unknown},
            }
            for number, (call, end) in enumerate(seen, 1)
        ]

    def open_count(self) -> int:
        with _explained():
            return self._open.result_store_size()

    def _wake(self, job: str) -> None:
        with _explained():
            self._open.put_data(job, b"1")
            self._queue.enqueue(job.encode())


def is_redis(place: str) -> bool:
    return place.startswith(("redis://", "rediss://"))


def _keys(storage: Any) -> list[str]:
    return [key.decode() if isinstance(key, bytes) else key for key in storage.result_items()]


def _storage(name: str, place: str) -> Any:
    if not is_redis(place):
        make_private(Path(place))  # SQLite gives its other files the same rights.
        return SqliteStorage(name, filename=place, fsync=True, timeout=30)
    require("redis")
    return RedisStorage(name, blocking=False, url=place)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:  # SQLite's and Redis's errors have no parent in common.
        raise Unavailable(f"the job store failed: {describe(error)}") from None
