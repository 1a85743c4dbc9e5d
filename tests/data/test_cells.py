import json

import pytest

from misstep import UserError
from misstep.cli.commands import sized_runner
from misstep.data.tasks import read_tasks

MIXED = """goal,setup.zip,setup.price,setup.country,setup.version
a,02134,19.99,NO,1.9
b,10001,20.50,SE,1.10
c,94110,20,TRUE,2
"""


@pytest.fixture
def read(tmp_path):
    def run(name, text, **hints):
        (tmp_path / name).write_text(text)
        return read_tasks(str(tmp_path / name), "tasks", hints=hints)

    return run


def column(tasks, name):
    return json.dumps([task.setup[name] for task in tasks])


def test_a_column_has_one_type(read):
    tasks = read("t.csv", MIXED)
    assert [column(tasks, name) for name in ("zip", "price", "country", "version")] == [
        '["02134", "10001", "94110"]',
        "[19.99, 20.5, 20.0]",
        '["NO", "SE", "TRUE"]',
        '["1.9", "1.10", "2"]',
    ]


def test_resets_hints_decide_a_columns_type(read):
    tasks = read("t.csv", MIXED, price=str | None, zip=int)
    assert (column(tasks, "price"), column(tasks, "zip")) == (
        '["19.99", "20.50", "20"]',
        "[2134, 10001, 94110]",
    )
    with pytest.raises(UserError, match=r"t\.csv:2: `country` is `NO`, but `reset` takes it as float"):
        read("t.csv", MIXED, country=float)


def test_yaml_loses_nothing_that_was_typed(read):
    padded = "- goal: Pay\n  setup: {version: 1.10}\n  answer: 1.10  # as printed\n"
    [task] = read("t.yaml", padded, version=str)
    assert (task.setup, task.answer) == ({"version": "1.10"}, "1.10")
    with pytest.raises(UserError, match=r"t\.yaml:2: `1\.10` may be text"):
        read("t.yaml", padded)
    with pytest.raises(UserError, match=r"t\.yaml:1: YAML takes `#123 for Ana` for a comment"):
        read("t.yaml", "- goal: Cancel order #123 for Ana\n")


def test_nan_is_refused_for_what_it_is(read):
    with pytest.raises(UserError, match=r"t\.jsonl:1: JSON has no `NaN`"):
        read("t.jsonl", '{"goal": "a", "setup": {"price": NaN}}')


@pytest.mark.parametrize(
    "text", ['{"tasks":[{"goal":"a"}],"version":1}', '{"v": {"x": [1]}, "data": [{"goal":"a"}]}']
)
def test_a_list_of_tasks_may_stand_among_other_keys(read, text):
    assert [task.goal for task in read("t.json", text)] == ["a"]


def test_an_empty_prompt_is_what_reset_returns(tmp_path):
    (tmp_path / "tools.py").write_text("def reset(plant, **row):\n    return plant and f'Water the {plant}.'")
    rows = [{"prompt": [{"role": "user", "content": ""}], "plant": plant} for plant in ("fern", "ivy", "")]
    (config := tmp_path / "config.yaml").write_text(
        "{model: none, format: plan, env: tools.py, tasks: t.json, columns: {goal: prompt, setup: '*'}}"
    )
    (tmp_path / "t.json").write_text(json.dumps(rows[:2]))
    splits = sized_runner(config, []).splits
    assert {task.goal for task in splits.train + splits.test} == {"Water the fern.", "Water the ivy."}
    (tmp_path / "t.json").write_text(json.dumps(rows))
    with pytest.raises(UserError, match="the prompt is empty"):
        sized_runner(config, [])
