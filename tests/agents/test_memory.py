import sqlite3
from contextlib import closing

import pytest

from misstep import Task
from misstep.agents.memory import Memory
from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.types.episode import Episode, Step
from misstep.types.reflection import parse_reflection
from scenes import SOLVED, failed

GOAL = "I'm Ana: add a mug and ship it to Rome."


def lesson(goal, advice):
    return Episode(task=Task(goal=goal), format="plan-v1"), parse_reflection(failed(advice=advice))


def recalled(memory, goal, form="plan", count=3, window=100, **more):
    agent = {"max_lessons": count, "lesson_window": window}
    return memory.recall(
        Task(goal=goal), Config(model="", env="", tasks="", format=form, agent=agent), **more
    )


def advice(memory, goal, **more):
    return [text.rpartition(": ")[2] for text in recalled(memory, goal, "plan-v1", **more)]


def mistake(goal=GOAL, needs="add mug: 3; ship Rome: missing; undo ship it: missing"):
    calls = [("find", {"name": "Ana"}, True), ("ship", {"city": "it"}, False)]
    steps = [Step(number=1, attempt=0, call="", tool=t, arguments=a, read_only=r) for t, a, r in calls]
    text = failed().replace("add mug: 3; ship Rome: missing", needs)
    return Episode(task=Task(goal=goal), steps=steps), parse_reflection(text)


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        ("i'm Ben, add a hat and ship it to Paris", ["add hat, ship Paris"]),
        ("I'm Ben: add a Rome and ship it to mug.", ["add Rome, ship mug"]),
        ("I'm Ben: drop a hat and ship it to Paris.", []),
        ("I'm Ben: add a hat and ship nothing to Paris.", []),
        ("I'm Ben: add a hat and ship it to Paris, then cancel.", []),
    ],
)
def test_a_lesson_is_reworded_for_a_goal_that_differs_only_in_its_values(goal, expected):
    (memory := Memory()).add([mistake()])
    assert recalled(memory, goal) == expected


def test_a_number_is_swapped_with_its_sign():
    (memory := Memory()).add([mistake("Adjust it by -5.", "adjust -5: missing")])
    assert recalled(memory, "Adjust it by 5.") == ["adjust 5"]


def test_the_newest_lessons_of_a_kind_vote():
    needs = ["add mug: missing", "add mug: missing", "remove mug: missing"]
    (memory := Memory()).add(mistake(f"Ana wants a mug{'!' * i}", text) for i, text in enumerate(needs))
    assert recalled(memory, "Ben wants a hat") == ["add hat"]
    assert recalled(memory, "Ben wants a hat", count=1) == ["remove hat"]


def test_a_lesson_of_version_1_is_never_taken_for_a_whole_plan():
    (memory := Memory()).add([lesson(GOAL, "ship Rome")])
    assert (recalled(memory, GOAL, own=True), advice(memory, GOAL, own=True)) == ([], ["ship Rome"])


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
        [lesson("ship", "a"), lesson("ship", "a"), (mistake()[0], parse_reflection(SOLVED))]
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
