import json
import shutil
import subprocess
import sys

import pytest

from misstep import read_episodes
from misstep.cli.main import main
from misstep.data.episode_files import write_episodes
from scenes import FORGETFUL, RIGHT, ROOT, SOLVED, play, shop, shop_task

EXTRAS = [
    "bm25s",
    "fastapi",
    "gguf",
    "huey",
    "langgraph",
    "llguidance",
    "mcp",
    "openai",
    "Stemmer",
    "uvicorn",
]


@pytest.mark.slow
def test_a_plain_install_checks_the_starter_and_trains_and_names_the_extra_that_serving_needs(
    tmp_path, project
):
    script = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
from misstep.cli.main import main
assert not main(["init", "demo"]) and "torch" not in sys.modules
quick = ["output_dir=run", "train.max_steps=0", "eval.max_tasks=1", "eval.controls=[untrained_critic]"]
assert not main(["train", {str(project)!r}, *quick])
assert main(["serve", "run"]) == 1
assert not main(["check", "demo/config.yaml", "--json"])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '".[serve]"' in done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert (found["tools"], found["tasks"], found["format"]) == (4, 100, "native")


def test_init_overwrites_nothing(cli, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "already exists" in cli("init", tmp_path)["error"]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (
            {"solution": ["lend_bok(1)"]},
            "step 1 calls `lend_bok`, which Library does not have. Did you mean `lend_book`?",
        ),
        ({"solution": ['find_member("Zed")']}, 'step 1, find_member("Zed"), fails: no member is called Zed'),
        ({"solution": ["find_member(Ana)"]}, "arguments must be literals"),
        ({"solution": ["answer(1)", "answer(2)"]}, "goes on after `answer`"),
        ({"answer": 1, "setup": {"loan": {}}}, "Library.reset raised TypeError"),
        ({"answer": 1, "tools": ["lend"]}, "`tools` lists `lend`"),
        (
            {"answer": 1, "followups": [{"goal": "And?", "solution": "x()"}]},
            "only a later turn has a solution",
        ),
        ({}, "nothing can grade this task"),
    ],
)
def test_a_bad_task_is_named_before_anything_is_written(cli, project, task, message):
    with (project.parent / "tasks.jsonl").open("a") as file:
        file.write(json.dumps({"goal": "g", **task}))
    command = "check" if "solution" in task else "train"  # Training sets one bad solution aside.
    error = cli(command, project, f"output_dir={project.parent}/run")["error"]
    assert "tasks.jsonl:101: " in error
    assert message in error
    assert not (project.parent / "run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=/no/such/folder", "`model`: cannot load"),
        ("tasks=absent.jsonl", "absent.jsonl: No such file"),
        ("env=absent.py:Library", "there is no file"),
        ("env=tools.py", "Write it as path.py:name"),
        ("strategy=reflct", "Did you mean `reflect`?"),
        ("lora.target_modules=[nowhere]", "`lora.target_modules` does not fit"),
        ("seed", "is not an override"),
    ],
)
def test_a_bad_setting_stops_the_run_before_anything_is_written(cli, project, override, message):
    assert message in cli("train", project, f"output_dir={project.parent}/run", override)["error"]
    assert not (project.parent / "run").exists()


@pytest.mark.slow
def test_duplicates_and_overlap_only_warn_and_prints_stay_off_standard_output(cli, project):
    tasks = project.parent / "tasks.jsonl"
    tasks.write_text(tasks.read_text() * 2)
    with (project.parent / "tools.py").open("a") as file:
        file.write("print('loading')")
    duplicates, overlap = cli("check", project, f"eval_tasks={tasks}", "rewards={}")["warnings"]
    assert "duplicates" in duplicates
    assert "also training tasks" in overlap


@pytest.mark.slow
def test_rollouts_can_be_scored_again_with_the_same_result(cli, finished_run, tmp_path):
    config, out = finished_run / "config.yaml", tmp_path / "episodes.jsonl"
    first = cli("rollout", config, "--out", out, "--bundle", finished_run, "--samples", 2, "eval.max_tasks=3")
    assert first["episodes"] == 6
    assert (
        cli("score", out, "--config", config, "--out", tmp_path / "again.jsonl")["rewards"]
        == first["rewards"]
    )
    assert list(read_episodes(tmp_path / "again.jsonl")) == list(read_episodes(out))
    assert "already exists" in cli("rollout", config, "--out", out)["error"]
    assert "planner/plan_noise" in cli("score", finished_run / "episodes/step-1.jsonl")["rewards"]


def test_score_applies_a_new_reward_or_a_new_checker(cli, tmp_path):
    file = tmp_path / "episodes.jsonl"
    write_episodes(file, [play(shop(), shop_task(), plan, SOLVED) for plan in (RIGHT, FORGETFUL)])
    (tmp_path / "new.py").write_text(
        "def length(episode, attempt): return len(episode.steps)\n"
        "def lenient(task, env, answer): return 'mug' in env.orders[3]['items']"
    )
    stored = cli("score", file, f"rewards.length.function={tmp_path}/new.py:length")
    assert (stored["success"], stored["rewards"]["planner/length"]) == (0.5, 3.5)
    replayed = cli(
        "score", file, "--config", ROOT / "configs/smoke.yaml", f"checker={tmp_path}/new.py:lenient"
    )
    assert (replayed["success"], replayed["rewards"]["critic/verdict"]) == (1.0, 1.0)


@pytest.mark.slow
def test_eval_gives_the_runs_own_results_again_and_can_split_them_by_role(cli, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    arms = cli("eval", run, "eval.extra_arms=[planner_only]")["arms"]
    assert list(arms) == ["base", "warm_start", "trained", "planner_only"]
    name = "episodes/eval-trained.jsonl"
    assert (run / name).read_text() == (finished_run / name).read_text()


@pytest.mark.slow
def test_task_text_stays_text_in_the_report(cli, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    results = json.loads((run / "eval.json").read_text())
    results["arms"]["trained"]["by_tag"]["<script>x</script>"] = {"success": 0.5, "n": 2}
    (run / "eval.json").write_text(json.dumps(results))
    cli("report", run)
    html = (run / "report.html").read_text()
    assert "&lt;script&gt;" in html
    assert "<script>x" not in html
    assert "<polyline" in html


@pytest.mark.slow
def test_an_exported_bundle_runs_a_goal_as_evaluation_did(cli, finished_run, tmp_path):
    cli("export", finished_run, tmp_path / "out")
    assert "not empty" in cli("export", finished_run, tmp_path / "out")["error"]
    evaluated = next(read_episodes(finished_run / "episodes/eval-trained.jsonl"))
    env, setup = f"{finished_run.parent}/tools.py:Library", json.dumps(evaluated.task.setup)
    ran = cli(
        "run", tmp_path / "out", evaluated.task.goal, "--env", env, "--setup", setup, "runtime.dtype=float32"
    )
    assert "find_member(name) -> id" in ran["turns"][0]["prompt"][0]["content"]
    assert [(t["prompt"], t["ids"]) for t in ran["turns"]] == [(t.prompt, t.ids) for t in evaluated.turns]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("manifest.json", '{"version": 3}', "Upgrade misstep"),
        ("manifest.json", "{", "damaged"),
        ("critic/adapter_model.safetensors", "cut short", "not a whole adapter"),
    ],
)
@pytest.mark.slow
def test_a_damaged_or_newer_bundle_is_refused(cli, finished_run, tmp_path, file, content, message):
    bundle = shutil.copytree(finished_run / "bundle", tmp_path / "bundle")
    (bundle / file).write_text(content)
    assert message in cli("run", bundle, "goal", "--env", f"{finished_run.parent}/tools.py:Library")["error"]


def test_control_characters_never_reach_the_terminal(project, capsys):
    (project.parent / "tasks.jsonl").write_text(json.dumps({"\x1b[2J": 1}))
    assert main(["check", str(project)]) == 1
    assert "\\x1b[2J" in capsys.readouterr().err


@pytest.mark.slow
def test_running_out_of_memory_where_nothing_can_be_split_names_the_settings(cli, project, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", refuse)
    assert "Out of memory. Lower" in cli("train", project, f"output_dir={project.parent}/run")["error"]
