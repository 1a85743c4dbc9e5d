"""Lessons from earlier episodes, in SQLite."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

from misstep.agents.lessons import WORD, lesson_from, reworded
from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.core.files import check_version, make_private
from misstep.core.values import one_line, shorten
from misstep.render.plan import advice_line
from misstep.types.episode import Episode
from misstep.types.reflection import Next, Reflection
from misstep.types.routing import words_of
from misstep.types.settings import Format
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

    def recall(self, task: Task, config: Config, own: bool = False) -> list[str]:
        """Return the advice that the newest lessons of the goal's kind most agree on, if there are any.

        The task's own lessons would give its answer away, so they are included only with `own`.
        """
        settings, words = config.agent, WORD.findall(task.goal)
        query = " OR ".join(f'"{word}"' for word in words_of(task.goal)[:QUERY_WORDS])
        is_v1 = config.format is Format.PLAN_V1
        with _explained(self._place):
            rows = self._database.execute(
                "SELECT goal, lesson FROM lessons WHERE lessons MATCH ? AND task != ? "
                "AND rowid > (SELECT coalesce(max(rowid), 0) FROM lessons) - ? "
                f"ORDER BY {'rank, ' * is_v1}rowid DESC",
                (query or '""', "" if own else task.fingerprint, settings.lesson_window),
            ).fetchall()
        if is_v1:  # Its planners were trained to read the closest lessons as they stand.
            closest = rows[: settings.max_lessons]
            return [f"{shorten(one_line(goal), GOAL_CHARS)} -> {lesson}" for goal, lesson in closest]
        fitting = filter(None, (reworded(goal, lesson, words) for goal, lesson in rows))
        return [advice for advice, _ in Counter(islice(fitting, settings.max_lessons)).most_common(1)]

    def remember(self, episodes: Iterable[Episode]) -> None:
        """Store what the episodes' critics said of mistakes. No grade is read."""
        self.add((e, reflection) for e in episodes if not e.excluded for reflection in e.reflections)

    def add(self, reflections: Iterable[tuple[Episode, Reflection]]) -> None:
        rows = [(*lesson, e.task.fingerprint) for e, said in reflections if (lesson := _lesson(e, said))]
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


def _lesson(episode: Episode, reflection: Reflection) -> tuple[str, str] | None:
    if reflection.problem or not reflection.advice or reflection.next not in (Next.REPLAN, Next.GIVE_UP):
        return None
    if episode.format is Format.PLAN_V1:
        return episode.task.goal, one_line(advice_line(reflection.model_copy(update={"step": None})))
    return lesson_from(episode, reflection) if reflection.next is Next.REPLAN else None


def _check(database: sqlite3.Connection, place: object) -> None:
    [(application, version)] = database.execute("SELECT * FROM pragma_application_id, pragma_user_version")
    check_version(place, version if application == APPLICATION else None, VERSION)


@contextmanager
def _explained(place: object) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise UserError(f"{place}: {error}. Restore it from a copy, or give another file.") from None
