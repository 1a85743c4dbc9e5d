"""Whole runs of the other strategies and of the hierarchy, on a tiny model."""

import io
import json
import shutil

import pytest

from endpoint import endpoint
from misstep import read_episodes
from misstep.agents.memory import Memory
from misstep.agents.strategies import STRATEGIES
from misstep.bundle import read_manifest
from misstep.config.reader import read_config
from misstep.data.tasks import read_tasks
from misstep.run_folder import RunFolder
from misstep.types.plan import render_plan, solution_plan
from scenes import RIGHT, ROOT, SOLVED, shop_task

pytestmark = pytest.mark.slow

SHORT = ["warm_start.epochs=0", "warm_start.critic_examples=2", "train.max_steps=1", "agent.search_nodes=2"]


@pytest.fixture
def oracle(project):
    """A scripted endpoint that knows every solution."""
    tasks = read_tasks(read_config(project).tasks, "tasks")
    plans = {task.goal: render_plan(solution_plan(task)) for task in tasks}

    def reply(body):
        system, user = (message["content"] for message in body["messages"])
        return plans[user.split("\n")[0]] if "\nTools:" in system else SOLVED

    with endpoint(reply) as server:
        yield server


def test_every_strategy_is_trained_and_compared_by_one_command(cli, project, tmp_path):
    words = ["compare", project, "--minutes", "0.001", "--out", tmp_path / "out", *SHORT]
    results = cli(*words)
    assert list(results["strategies"]) == list(STRATEGIES)
    assert all(own["training_seconds"] > 0 and own["n"] == 4 for own in results["strategies"].values())
    assert all(f"<td>{name}</td>" in (tmp_path / "out/report.html").read_text() for name in STRATEGIES)
    assert "--resume" in cli(*words)["error"]
    again = cli(*words, "--resume", "--strategies", "rewoo")["strategies"]["rewoo"]
    assert again["training_seconds"] == results["strategies"]["rewoo"]["training_seconds"]


@pytest.mark.parametrize("strategy", ["react", "rewoo"])
def test_strategies_with_turns_of_their_own_take_rl_steps(cli, project, tmp_path, strategy):
    cli("train", project, f"strategy={strategy}", f"output_dir={tmp_path / 'run'}", *SHORT)
    assert RunFolder(tmp_path / "run").saved_steps()[-1] == 1


def test_test_tasks_leave_no_lessons_in_the_bundle_and_a_served_goal_starts_from_those_there(
    cli, project, tmp_path
):
    run = tmp_path / "run"
    cli("train", project, f"output_dir={run}", "strategy=reflexion", *SHORT)
    stored = (run / "bundle/memory.sqlite").read_bytes()
    task = next(e.task for e in read_episodes(run / "episodes/step-1.jsonl") if not e.success)
    own = tmp_path / "own.db"
    place = ["--env", f"{project.parent}/tools.py:Library", "--setup", json.dumps(task.setup)]
    [advice] = cli("run", run, task.goal, *place, f"memory.path={own}")["lessons"]
    assert advice.split()[-1] in task.goal
    assert len(Memory(own))
    assert (run / "bundle/memory.sqlite").read_bytes() == stored


def test_eval_fits_the_hierarchy_and_the_bundle_then_escalates(cli, finished_run, project, oracle, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    large = oracle.role("large_planner", input_price=5)
    results = cli("eval", run, *large, "hierarchy.target=1")
    assert [results["arms"][arm]["success"] for arm in ("small_alone", "large_alone", "hierarchy")] == [
        0,
        1,
        1,
    ]
    assert results["hierarchy"]["recovered"] == 1
    assert read_manifest(run / "bundle").routing.threshold == results["hierarchy"]["threshold"]
    assert oracle.url not in (run / "bundle/manifest.json").read_text()
    assert "random escalation" in (run / "report.html").read_text()
    task = next(read_episodes(run / "episodes/eval-hierarchy.jsonl")).task
    words = [
        "run",
        run,
        task.goal,
        "--env",
        f"{project.parent}/tools.py:Library",
        "--setup",
        json.dumps(task.setup),
    ]
    assert cli(*words)["status"] == "partially completed"
    assert cli(*words, *large)["turns"][-1]["model"] == "big"


@pytest.mark.parametrize(("remote", "trained"), [("planner", "critic"), ("critic", "planner")])
def test_one_role_trains_while_the_other_is_remote(cli, project, oracle, tmp_path, remote, trained):
    results = cli("train", project, f"output_dir={tmp_path / 'run'}", *SHORT, *oracle.role(remote))
    assert read_manifest(tmp_path / "run/bundle").roles == [trained]
    first, last = (tmp_path / f"run/checkpoint-{n}/{trained}/adapter_model.safetensors" for n in (0, 1))
    assert first.read_bytes() != last.read_bytes()
    assert results["arms"]["trained"]["n"] == 4


def test_the_large_models_successes_join_the_warm_start(cli, tiny, tmp_path):
    task = shop_task().model_dump(exclude={"id", "history"})
    (tasks := tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    config = [ROOT / "configs/quickstart.yaml", f"model={tiny}", f"tasks={tasks}", "strategy=plan_solve"]
    with endpoint(lambda body: RIGHT) as server:
        cli("rollout", *config, "--large", "--out", tmp_path / "large.jsonl", *server.role("large_planner"))
    brief = ["train.max_steps=0", "eval.max_tasks=1", "agent.max_plan_tokens=4", "wandb.mode=disabled"]
    given = f"warm_start.episodes=[{tmp_path / 'large.jsonl'}]"
    cli("train", *config, *brief, given, "warm_start.repair_examples=0", f"output_dir={tmp_path / 'run'}")
    assert "gave solutions or look-ups to 1 training tasks" in cli.stderr
    assert "warm_start_planner" in (tmp_path / "run/metrics.jsonl").read_text()


def test_run_asks_a_person_when_it_is_stuck(cli, finished_run, project, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("try the other book\n"))
    with endpoint(lambda body: "verdict: failed\nnext: escalate") as server:
        words = ["--env", "none", "--ask", *server.role("critic")]
        turns = cli("run", finished_run, "Say hello", *words)["turns"]
    assert "What should be done?" in cli.stderr
    assert [turn["text"] for turn in turns if turn["role"] == "person"] == ["try the other book", ""]
    assert turns[3]["prompt"][1]["content"].endswith("try the other book")
