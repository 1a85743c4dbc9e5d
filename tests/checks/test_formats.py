import json

import pytest

import scenes


@pytest.fixture
def native(tmp_path, tiny_with_tools):
    return scenes.write_project(tmp_path / "native", tiny_with_tools)


def test_auto_is_native_where_the_template_has_tools_and_the_strategy_needs_no_references(
    cli, project, native
):
    assert cli("check", project)["format"] == "plan"
    assert cli("check", native, "strategy=rewoo")["format"] == "plan"
    found = cli("check", native, "system=Note: be brief.")
    assert found["format"] == "native"
    assert "Note: be brief." in found["prompt"]["text"]
    assert '"name": "lend_book"' in found["prompt"]["text"]


@pytest.mark.parametrize(
    ("has_tools", "overrides", "message"),
    [
        (False, ["format=native"], "has no place for tools. Set format=plan"),
        (True, ["format=native", "strategy=plan_solve"], "Set strategy=react"),
        (True, ["runtime.max_context=200"], "but the context holds 200. Lower `agent.tool_detail`"),
        (False, ["roles.user.url=http://127.0.0.1:1/v1", "roles.user.model=m"], "only the native format"),
    ],
)
def test_what_cannot_run_is_refused_before_training(
    cli, project, native, tmp_path, has_tools, overrides, message
):
    config = native if has_tools else project
    assert message in cli("train", config, *overrides, f"output_dir={tmp_path / 'run'}")["error"]
    assert not (tmp_path / "run").exists()


def spoil(project, count):
    lines = (path := project.with_name("tasks.jsonl")).read_text().splitlines()
    bad = [json.dumps(json.loads(line) | {"solution": ["lend_bok(1)"]}) for line in lines[:count]]
    path.write_text("\n".join([*bad, *lines[count:]]))


@pytest.mark.slow
def test_a_few_bad_solutions_are_set_aside_with_their_reasons(cli, project, tmp_path):
    spoil(project, 2)
    assert "Training would set these solutions aside" in cli("check", project)["error"]
    quick = ["train.max_steps=0", "strategy=plan_solve", "eval.max_dev_tasks=0"]
    assert "error" not in cli("train", project, *quick, f"output_dir={tmp_path / 'run'}")
    assert "2 solutions are set aside, and with them 2 tasks" in cli.stderr
    assert "tasks.jsonl:2: solution step 1 calls `lend_bok`" in cli.stderr


def test_many_bad_solutions_stop_the_run(cli, project, tmp_path):
    spoil(project, 30)
    assert "Did you mean `lend_book`?" in cli("train", project, f"output_dir={tmp_path / 'run'}")["error"]
