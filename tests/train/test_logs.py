import json

import pytest

from chats import calls, lending, result, says, user, write_log
from misstep.algorithms.examples import Examples
from misstep.algorithms.sft_dataset import SftDataset
from misstep.algorithms.stored import from_episodes
from misstep.checks.tasks import check
from misstep.cli.starter import MEMBERS, TITLES
from misstep.config.reader import read_config
from misstep.rollouts.runner import RolloutRunner
from scenes import play

pytestmark = pytest.mark.slow

LOANS = [(name, title, number) for number, name in enumerate(MEMBERS, 1) for title in TITLES[:2]]


@pytest.fixture
def episodes(cli, tmp_path):
    log = write_log(tmp_path / "log.jsonl", *(lending(*loan, slips=loan[1] == "Dune") for loan in LOANS))
    return cli("import", log, "--out", tmp_path / "episodes.jsonl")["out"]


def test_logs_give_solutions_to_tasks_with_the_same_goal_and_their_fixes_teach_both_roles(project, episodes):
    tasks = [{"goal": f"Lend {title} to {name}.", "tags": [title, name]} for name, title, _ in LOANS]
    (project.parent / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    runner = RolloutRunner(read_config(project, [f"warm_start.episodes=[{episodes}]"]))
    runner.checker = lambda task, env, answer: {"lend": env.loans == dict([task.tags])}
    found, mistakes = from_episodes(make := Examples(runner))
    assert len(found) == len(runner.splits.train)
    assert len(mistakes) == sum("Dune" in task.goal for task in found) > 0
    make.adopt(found)
    dataset = SftDataset(make, mistakes)
    for units in (dataset.for_planner(1, 2), dataset.for_critic(4, 0, lambda jobs: [], {})):
        assert any("no member is called" in e.prompt[-1]["content"] for unit in units for e in unit)


def test_recorded_calls_are_graded_against_what_worked(cli, project, tmp_path):
    add, locked = ("add", {"item": "mug"}), "Error: locked"
    chat = [user("Add a mug."), calls(("a", *add)), result("a", locked), calls(("b", "unlock", {}))]
    chat += [result("b", "ok"), calls(("c", *add)), result("c", {"count": 1}), says("Done.")]
    out = cli("import", write_log(tmp_path / "log.jsonl", chat), "--out", tmp_path / "out.jsonl")["out"]
    check(runner := RolloutRunner(read_config(project, ["env=logs", f"tasks={out}"])))
    [task] = runner.splits.train
    assert play(runner, task, 'unlock()\nadd("mug")').success
    assert play(runner, task, 'add("mug")').steps[0].error == locked
    wrong = play(runner, task, 'unlock()\nadd("pen")')
    assert (wrong.success, wrong.steps[-1].ok, wrong.attempts[0].truth.cause) == (
        False,
        True,
        "wrong_argument",
    )


def test_a_later_turn_starts_from_the_earlier_ones(cli, project, tmp_path):
    log = write_log(tmp_path / "log.jsonl", [*lending(), *lending("Ana", "Emma", 1)])
    out = cli("import", log, "--out", tmp_path / "out.jsonl")["out"]
    check(runner := RolloutRunner(read_config(project, ["env=logs", f"tasks={out}"])))
    [later] = [task for task in [*runner.splits.train, *runner.splits.test] if task.history]
    episode = play(runner, later, "\n".join(later.solution))
    assert episode.success and episode.earlier[0].steps[0].result == {"id": 2}


def test_logs_alone_train_and_the_report_says_that_nothing_ran(cli, project, episodes, tmp_path):
    words = ["env=logs", f"tasks={episodes}", f"output_dir={tmp_path / 'run'}", "train.max_steps=1"]
    assert cli("train", project, *words)["executed"] is False
    assert "Expected time" in cli.stderr
    assert "Nothing was executed" in (tmp_path / "run/report.html").read_text()
