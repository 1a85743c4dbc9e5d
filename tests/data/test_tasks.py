import json

import pytest

from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.data.tasks import load_splits, read_tasks


def splits_of(path, rows, **settings):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = load_splits(Config(model="", env="", tasks=str(path), **settings))
    return [sorted(task.goal for task in part) for part in (found.train, found.dev, found.test)]


def test_a_fifth_is_held_out_and_a_tenth_of_the_rest_whatever_the_seed_or_order(tmp_path):
    rows = [{"goal": f"task {n}"} for n in range(100)]
    first = splits_of(tmp_path / "t.jsonl", rows)
    assert list(map(len, first)) == [72, 8, 20]
    assert splits_of(tmp_path / "t.jsonl", rows[::-1], seed=5) == first


def test_copies_of_a_task_never_straddle_a_split(tmp_path):
    train, dev, test = splits_of(
        tmp_path / "t.jsonl", [{"goal": f"task {n % 30}", "id": n} for n in range(90)]
    )
    assert not set(train) & set(dev + test)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    (tmp_path / "t.jsonl").write_bytes('{"goal": "café", "solution": "a()\\nb()"}\r\n\r\n'.encode(encoding))
    [task] = read_tasks(str(tmp_path / "t.jsonl"), "tasks")
    assert (task.goal, task.solution) == ("café", ["a()", "b()"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"goal": "x"', "not valid JSON"),
        ('{"gaol": "x"}', "Did you mean `goal`"),
        ('{"goal": " "}', "`goal` is missing"),
        ('{"goal": "x", "setup": 3}', "`setup`"),
        ("[1]", "a task is an object"),
    ],
)
def test_a_broken_line_is_named(tmp_path, line, message):
    (tmp_path / "t.jsonl").write_text(f'{{"goal": "fine"}}\n\n{line}\n')
    with pytest.raises(UserError, match=f"t.jsonl:3: .*{message}"):
        read_tasks(str(tmp_path / "t.jsonl"), "tasks")


def test_the_first_format_splits_tasks_as_if_they_had_no_system_prompt(tmp_path):
    def splits(form, **more):
        rows = (json.dumps({"goal": f"goal {number}"} | more) for number in range(30))
        (path := tmp_path / "tasks.jsonl").write_text("\n".join(rows))
        return [
            task.id for task in load_splits(Config(model="m", env="e", tasks=str(path), format=form)).test
        ]

    assert splits("plan-v1", system="Be brief.") == splits("plan") != splits("plan", system="Be brief.")
