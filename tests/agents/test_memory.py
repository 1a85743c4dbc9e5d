import sqlite3
from contextlib import closing

import pytest

from misstep import Task
from misstep.agents.memory import Memory
from misstep.core.errors import UserError
from misstep.types.reflection import parse_reflection
from scenes import SOLVED, failed


def lesson(goal, advice):
    return Task(goal=goal), parse_reflection(failed(advice=advice))


def advice(memory, goal, count=3, window=100, **more):
    return [text.rpartition(": ")[2] for text in memory.recall(Task(goal=goal), count, window, **more)]


def test_lessons_outlast_the_process_and_come_back_by_relevance(tmp_path):
    Memory(tmp_path / "m.db").add(
        [lesson("refund a lamp", "a"), lesson("ship hats", "b"), lesson("pay", "c")]
    )
    assert advice(Memory(tmp_path / "m.db"), "shipping a hat")[0] == "b"
    assert advice(Memory(tmp_path / "m.db"), "shipping a hat", count=1) == ["b"]


def test_only_the_newest_are_searched():
    (memory := Memory()).add([lesson("ship it", "old"), lesson("pay", "x"), lesson("ship that", "new")])
    assert advice(memory, "ship", window=2) == ["new"]


def test_a_lesson_is_kept_once_and_a_success_teaches_none():
    (memory := Memory()).add(
        [lesson("ship", "a"), lesson("ship", "a"), (Task(goal="g"), parse_reflection(SOLVED))]
    )
    memory.add([lesson("ship", "a")])
    assert len(memory) == 1
    assert (advice(memory, "ship"), advice(memory, "ship", own=True)) == ([], ["a"])


@pytest.mark.parametrize("goal", ['ship" OR x NEAR(', "ship * AND -", "ship'; DROP TABLE lessons; --"])
def test_a_goal_is_never_read_as_a_query(goal):
    (memory := Memory()).add([lesson("ship", "a")])
    assert (advice(memory, goal), advice(memory, "42?")) == (["a"], [])


def test_another_programs_database_a_newer_memory_and_junk_are_refused_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "theirs")) as database:
        database.execute("CREATE TABLE orders (id)")
    Memory(tmp_path / "newer")
    with closing(sqlite3.connect(tmp_path / "newer")) as database:
        database.execute("PRAGMA user_version = 99")
    (tmp_path / "junk").write_text("not a database" * 20)
    for name, message in (
        ("theirs", "did not write"),
        ("newer", "Upgrade misstep"),
        ("junk", "not a database"),
    ):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(UserError, match=message):
            Memory(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
