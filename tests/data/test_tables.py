import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from misstep.config.reader import read_config
from misstep.config.schema import Columns
from misstep.core.errors import UserError
from misstep.data.tasks import load_splits, read_tasks
from misstep.types.task import Task

ROWS = [
    {
        "goal": 'Lend "Dune", to Zoë; now',
        "setup": {"loans": {"Emma": "Ana"}},
        "solution": ['find(name="a); b")', "lend($1.id)"],
        "tags": ["x", "y"],
    },
    {"goal": "Count", "setup": {"open": True}, "solution": ["count()"], "answer": 3},
]


def table(delimiter=",", cell=json.dumps, title="", names=str, rows=ROWS):
    text, keys = io.StringIO(), ["goal", "setup", "solution", "tags", "answer"]
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(names, keys))
    for row in rows:
        values = (row.get(key, "") for key in keys)
        writer.writerows([[cell(v) if isinstance(v, list | dict) else v for v in values], [""] * len(keys)])
    return title + text.getvalue()


def typed(value):
    return "; ".join(value) if isinstance(value, list) else json.dumps(value)


SAVED = {
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"tasks": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "capitals.jsonl": "\n".join(json.dumps({f"{k.title()} ": v for k, v in row.items()}) for row in ROWS),
    "list.yaml": yaml.safe_dump(ROWS),
    "documents.yml": yaml.safe_dump_all(ROWS),
    "plain.csv": table(),
    "excel.CSV": table(";", typed, "sep=;\nOur tasks;;;;\n\n", str.upper),
    "pandas.csv": table(cell=repr),
    "tabs.tsv": table("\t"),
    "unicode.txt": table("\t"),
}


def read(path, text=None, **columns):
    if text is not None:
        path.write_text(text)
    return [task.model_dump() for task in read_tasks(str(path), "tasks", Columns(**columns))]


def clean():
    return [Task(**row).model_dump() for row in ROWS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_them_gives_the_same_tasks(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(SAVED[name].encode(encoding))
    assert read(tmp_path / name) == clean()


def test_parquet_and_datasets_fill_in_no_fields(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list([{"tags": None, "answer": None} | row for row in ROWS])
    rows.to_parquet(tmp_path / "t.parquet")
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "t.parquet") == clean()
    (tmp_path / "c.yaml").write_text("{model: m, env: e, tasks: 'saved#train', eval_tasks: 'saved#test'}")
    splits = load_splits(read_config(tmp_path / "c.yaml"))
    # A test task is never trained on, even if `tasks` has it too.
    assert [t.model_dump() for t in splits.train + splits.test] == clean()
    with pytest.raises(UserError, match="its splits are train, test"):
        read(tmp_path / "saved")


def test_a_name_on_the_hub_is_not_taken_for_a_path(tmp_path):
    (tmp_path / "c.yaml").write_text("{model: m, env: e, tasks: 'me/my-tasks#train', eval_tasks: data/t.csv}")
    config = read_config(tmp_path / "c.yaml")
    assert (config.tasks, config.eval_tasks) == ("me/my-tasks#train", str(tmp_path / "data/t.csv"))


@pytest.mark.parametrize(
    "text", ["a(1); b($1)", "1. a(1) 2. b($1)", "a(1), b($1)", "- a(1)\n- b($1)", "a(\n  1\n)\nb($1)"]
)
def test_a_solution_in_one_string_is_split_at_its_calls(text):
    from misstep.types.plan import render_plan, solution_plan

    assert render_plan(solution_plan(Task(goal="g", solution=text))) == "1. a(1)\n2. b($1)"


def test_other_columns_are_mapped_and_text_that_only_looks_like_a_number_stays_text(tmp_path):
    text = "Question,Zip,Count,Notes\nShip it,01234,2,hm\n"
    [task] = read(tmp_path / "t.csv", text, goal="question", setup=["zip", "count"])
    assert (task["goal"], task["setup"]) == ("Ship it", {"zip": "01234", "count": 2})
    read_tasks(str(tmp_path / "t.csv"), "tasks", Columns(goal="question"), warnings := [])
    assert "nothing reads `Zip`, `Count`, `Notes`" in warnings[0]
    [task] = read(
        tmp_path / "t.yaml", "- {goal: g, answer: no, setup: {at: 12:30, day: 2026-01-02, id: 007}}"
    )
    assert (task["answer"], task["setup"]) == ("no", {"at": "12:30", "day": "2026-01-02", "id": "007"})


def test_a_dataset_for_trl_gives_its_whole_row_to_reset(tmp_path):
    row = {"prompt": [{"role": "user", "content": "Count up."}], "target": 3}
    [task] = read(tmp_path / "t.jsonl", json.dumps(row), goal="prompt", setup="*")
    assert (task["goal"], task["setup"]) == ("Count up.", row)


BOMB = "- goal: g\n  setup:\n    a0: &a0 [1]\n" + "".join(
    f"    a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 20)}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "goal,solution\nAdd a mug, please,add()\n", "t.csv:2: 3 cells under 2 columns"),
        ("t.csv", 'goal,solution\nok,a()\n"open,b()\n', "t.csv:3: cannot read this row"),
        ("t.csv", "goal,Goal\na,b\n", "t.csv:2: `goal` is given twice"),
        ("t.csv", "question,answer\na,b\n", "no column is called `goal`"),
        ("t.jsonl", '{"question": "a"}', "set `columns.goal` to one of question"),
        ("t.jsonl", '{"goal": "a", "goal": "b"}', "t.jsonl:1: `goal` is given twice"),
        ("t.json", '[{"goal": "a"},\n', "not closed"),
        ("t.json", '{"goal": "a", "setup": ' + "[" * 5000, "nested more than"),
        ("t.yaml", "- goal: a\n  goal: b\n", "t.yaml:2: .*given twice"),
        ("t.yaml", BOMB, "more than 2,000,000 values"),
        ("t.yaml", "- id:\xa0a\n  goal: b\n", "no-break spaces"),
        ("t.jsonl", '// ours\n{"goal": "a"}', "t.jsonl:1: JSON has no comments"),
        ("t.xlsx", "PK", "Save the tasks as CSV"),
        ("t.parquet", "text", "cannot be read as Parquet"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_ambiguous_or_too_large_is_refused_with_its_cause(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, text)


GOALS = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t",;'), min_size=1)


@given(
    st.lists(GOALS.map(str.strip).filter(lambda goal: goal not in ("", "goal")), min_size=1, max_size=3),
    st.sampled_from(",;\t"),
)
def test_any_goal_survives_a_spreadsheet(goals, delimiter):
    with tempfile.TemporaryDirectory() as folder:
        found = read(Path(folder, "t.csv"), table(delimiter, rows=[{"goal": goal} for goal in goals]))
    assert [task["goal"] for task in found] == goals


@given(
    st.sampled_from(list(SAVED)),
    st.integers(0, 300),
    st.integers(0, 9),
    st.text("\"',;:[]{}&*!-\n a", max_size=3),
)
def test_a_damaged_file_is_read_or_refused_by_name(name, at, cut, added):
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert read(Path(folder, name), SAVED[name][:at] + added + SAVED[name][at + cut :])
        except UserError as error:
            assert str(error).startswith(folder)
