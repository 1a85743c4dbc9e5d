"""Lessons from earlier episodes, in SQLite, recalled by the words that their goals share with a new one."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from misstep.core.errors import UserError
from misstep.core.files import check_version, make_private
from misstep.core.values import one_line, shorten
from misstep.render.plan import advice_line
from misstep.types.episode import Episode
from misstep.types.reflection import Next, Reflection
from misstep.types.routing import words_of
from misstep.types.task import Task

VERSION = 1
APPLICATION = 0x6D737470
"""This marks the file as ours, so that no other database is ever written to."""
GOAL_CHARS, QUERY_WORDS = 160, 200


class Memory:
    def __init__(self, path: Path | None = None) -> None:
        """Open the memory. Without a path it lasts only as long as the process."""
        self._place = path or ":memory:"
        with _explained(self._place):
            if path:
                make_private(path)
            self._database = sqlite3.connect(self._place, timeout=60)
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                if not self._database.execute("SELECT 1 FROM sqlite_master").fetchall():
                    columns = "goal, lesson UNINDEXED, task UNINDEXED, tokenize=porter"
                    self._database.execute(f"CREATE VIRTUAL TABLE lessons USING fts5({columns})")
                    self._database.execute(f"PRAGMA application_id = {APPLICATION}")
                    self._database.execute(f"PRAGMA user_version = {VERSION}")
            _check(self._database, self._place)

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM lessons").fetchone()[0]

    def recall(self, task: Task, count: int, window: int, own: bool = False) -> list[str]:
        """Return the best-matching lessons among the newest `window`.

        The task's own lessons would give its answer away, so they are included only with `own`.
        """
        query = " OR ".join(f'"{word}"' for word in words_of(task.goal)[:QUERY_WORDS])
        with _explained(self._place):
            rows = self._database.execute(
                "SELECT goal, lesson FROM lessons WHERE lessons MATCH ? AND task != ? "
                "AND rowid > (SELECT coalesce(max(rowid), 0) FROM lessons) - ? "
                "ORDER BY rank, rowid DESC LIMIT ?",
                (query or '""', "" if own else task.fingerprint, window, count),
            )
            return [f"{shorten(one_line(goal), GOAL_CHARS)} -> {lesson}" for goal, lesson in rows]

    def remember(self, episodes: Iterable[Episode]) -> None:
        """Store what the episodes' critics said of mistakes. No grade is read."""
        self.add((e.task, reflection) for e in episodes if not e.excluded for reflection in e.reflections)

    def add(self, reflections: Iterable[tuple[Task, Reflection]]) -> None:
        rows = [
            (task.goal, one_line(advice_line(reflection.model_copy(update={"step": None}))), task.fingerprint)
            for task, reflection in reflections
            if reflection.advice and not reflection.problem and reflection.next in (Next.REPLAN, Next.GIVE_UP)
        ]
        with _explained(self._place), self._database:
            known = set(self._database.execute("SELECT lesson, task FROM lessons"))
            new = (row for row in dict.fromkeys(rows) if row[1:] not in known)
            self._database.executemany("INSERT INTO lessons VALUES (?, ?, ?)", new)

    def save(self, path: Path) -> None:
        with _explained(path), closing(sqlite3.connect(path)) as target:
            self._database.backup(target)

    def load(self, path: Path) -> None:
        """Replace the lessons with those in the file, which is only read."""
        uri = f"{path.resolve().as_uri()}?mode=ro"
        with _explained(path), closing(sqlite3.connect(uri, uri=True)) as source:
            _check(source, path)
            source.backup(self._database)


def _check(database: sqlite3.Connection, place: object) -> None:
    [(application, version)] = database.execute("SELECT * FROM pragma_application_id, pragma_user_version")
    check_version(place, version if application == APPLICATION else None, VERSION)


@contextmanager
def _explained(place: object) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise UserError(f"{place}: {error}. Restore it from a copy, or give another file.") from None
