import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from misstep import UserError, load, read_episodes
from misstep.backends.completions import Completion
from misstep.run_folder import RunFolder
from misstep.train.checkpoints import State
from runs import KILL, ROLES, untimed, weights
from scenes import DEVICE, cpu_only

pytestmark = pytest.mark.slow


def test_a_run_folder_holds_all_that_it_should(finished_run):
    names = {path.name for path in finished_run.iterdir()}
    assert names >= {
        "config.yaml",
        "episodes",
        "checkpoint-2",
        "checkpoint-4",
        "eval.json",
        "report.html",
        "bundle",
    }
    assert list(finished_run.glob("wandb/offline-run-*/*.wandb"))
    steps = [line for line in RunFolder(finished_run).metrics() if line["stage"] == "rl"]
    assert [(line["step"], line["world_size"]) for line in steps] == [(1, 1), (2, 1), (3, 1), (4, 1)]
    assert steps[-1].keys() >= {"success", "flat_groups", "tokens_per_second", "reward/critic/verdict"}
    for role in ROLES:
        assert steps[-1][f"{role}/kl"] > 0
        assert steps[-1][f"{role}/entropy"] > 0
        assert steps[-1][f"{role}/logprob_gap_max"] < 1e-3
    assert [len([*read_episodes(finished_run / f"episodes/dev-{step}.jsonl")]) for step in (0, 4)] == [2, 2]
    arms = json.loads((finished_run / "eval.json").read_text())["arms"]
    assert {name: arm["n"] for name, arm in arms.items()} == {"base": 4, "warm_start": 4, "trained": 4}
    assert not any(map(torch.equal, weights(finished_run / "bundle"), weights(finished_run / "checkpoint-0")))


@cpu_only
def test_a_killed_run_resumes_to_the_same_weights_and_metrics(finished_run, project, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # This process's own would outlive the kill.
    run = tmp_path / "run"
    (project.parent / "kill.py").write_text(KILL)
    command = [sys.executable, "-m", "misstep", "train", project, f"output_dir={run}", "wandb.mode=auto"]
    command += ["rewards.kill.function=kill.py:reward"]
    killed = subprocess.run(command, env=os.environ | {"KILL_AT": "0/4/"}, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (RunFolder(run).saved_steps(), RunFolder(run).metrics()[-1]["step"]) == ([0, 2], 3)
    subprocess.run([*command, "--resume"], check=True, capture_output=True)
    assert all(map(torch.equal, weights(run / "bundle"), weights(finished_run / "bundle")))
    assert untimed(run) == untimed(finished_run)
    [logged] = run.glob("wandb/offline-run-*/*.wandb")
    assert b"warm_start_planner/loss" in logged.read_bytes()


def test_a_full_disk_leaves_the_previous_checkpoint_to_resume_from(cli, finished_run, project, monkeypatch):
    run, save = project.parent / "run", Path.write_bytes

    def fill_up(path, data):
        if "checkpoint-4" in str(path) and path.suffix == ".pt":
            save(path, data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        save(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        assert "No space left" in cli("train", project, f"output_dir={run}")["error"]
    assert RunFolder(run).saved_steps() == [0, 2]
    cli("train", project, "--resume", f"output_dir={run}")
    rounding = 0 if DEVICE == "cpu" else 1e-6  # A GPU's sums come in no fixed order.
    torch.testing.assert_close(
        weights(run / "bundle"), weights(finished_run / "bundle"), atol=rounding, rtol=0
    )


def test_another_run_is_never_overwritten(cli, finished_run, tmp_path):
    config, run = finished_run.parent / "config.yaml", shutil.copytree(finished_run, tmp_path / "run")
    before = {path: path.read_bytes() for path in run.glob("*.*")}
    assert "Add --resume" in cli("train", config, f"output_dir={run}")["error"]
    assert "`seed` was 0, not 1" in cli("train", config, f"output_dir={run}", "seed=1", "--resume")["error"]
    assert "is not a run" in cli("train", config, f"output_dir={tmp_path}")["error"]
    with FileLock(run / ".lock"):
        assert "another process" in cli("train", config, f"output_dir={run}", "--resume")["error"]
    assert before == {path: path.read_bytes() for path in before}


def test_flat_steps_are_counted_and_raise_an_alert(cli, project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flat = [f"rewards.{name}.weight=0" for name in ("plan_noise", "reflection_noise", "steps", "format")]
    run = RunFolder(tmp_path / cli("train", project, *flat)["run"])
    assert run.path.parent.name == "checkpoints"
    assert [line["flat_steps"] for line in run.metrics() if line["stage"] == "rl"] == [1, 2, 3, 4]
    assert "Every group was flat for 3 steps" in cli.stderr
    assert tmp_path / cli("train", project, *flat, "--resume")["run"] == run.path


def test_a_gap_between_sampler_and_trainer_raises_an_alert(cli, project, monkeypatch):
    append = Completion.append
    monkeypatch.setattr(Completion, "append", lambda self, token, p, chat: append(self, token, p - 0.5, chat))
    cli("train", project, f"output_dir={project.parent}/run", "train.max_steps=1")
    assert "Sampler and trainer disagree" in cli.stderr


def test_a_rate_of_zero_keeps_the_warm_starts_critic_while_the_planner_learns(cli, project):
    run = RunFolder(project.parent / "run")
    cli("train", project, f"output_dir={run.path}", "train.max_steps=1", "train.critic_learning_rate=0")

    def saved(step, role):
        return (run.checkpoint(step) / role / "adapter_model.safetensors").read_bytes()

    assert saved(1, "critic") == saved(0, "critic")
    assert saved(1, "planner") != saved(0, "planner")
    assert not any("critic/grad_norm" in line for line in run.metrics())


def test_the_base_arm_can_be_shortened_and_is_compared_on_its_own_tasks(cli, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    cli("eval", run, "eval.max_base_tasks=2")
    results = json.loads((run / "eval.json").read_text())
    assert [arm["n"] for arm in results["arms"].values()] == [2, 4, 4]
    assert [comparison["n"] for comparison in results["comparisons"]] == [2, 4]


def test_a_run_stops_when_a_reward_stays_broken(cli, project):
    (project.parent / "judge.py").write_text(
        "def ask(episode, attempt):\n    assert '/' not in episode.id, 'down'"
    )
    error = cli("train", project, f"output_dir={project.parent}/run", "rewards.judge.function=judge.py:ask")[
        "error"
    ]
    assert "3 steps in a row (reward `judge`: AssertionError: down)" in error


def test_the_bundle_takes_the_step_that_did_best_on_dev_tasks():
    assert State(step=16, dev_success={0: 0.3, 4: 0.5, 8: 0.5, 16: 0.4}).best_step == 8
    assert State(step=16).best_step == 16


def test_a_strategy_with_no_critic_trains_and_bundles_the_planner_alone(cli, project):
    run = project.parent / "run"
    cli("train", project, f"output_dir={run}", "strategy=plan_solve", "train.max_steps=1")
    assert {path.name for path in (run / "bundle").iterdir()} == {"planner", "manifest.json"}
    assert cli("eval", run)["arms"]["trained"]["n"] == 4
    assert "has no critic. Give `roles.critic`" in cli("rollout", project, "--bundle", run)["error"]


def test_dev_success_has_stalled_once_several_measurements_bring_no_new_best():
    state = State(dev_success={0: 0.3, 4: 0.5, 8: 0.5, 12: 0.4})
    assert [state.has_stalled(patience) for patience in (None, 2, 3, 4)] == [False, True, False, False]


@pytest.mark.parametrize("limit", [["train.patience=1", "train.eval_steps=1"], ["train.max_minutes=1e-6"]])
def test_rl_ends_early_on_a_plateau_or_at_its_budget_and_stays_ended(cli, project, limit):
    run = project.parent / "run"
    for more in ([], ["--resume"]):
        cli("train", project, f"output_dir={run}", *limit, *more)
        assert RunFolder(run).saved_steps() == ([0, 1] if len(limit) == 2 else [0])


def test_a_bundle_settles_when_to_review_and_an_untaught_critic_is_refused(cli, project, finished_run):
    run = project.parent / "run"
    cli(
        "train",
        project,
        f"output_dir={run}",
        "agent.review=auto",
        "train.max_steps=1",
        "train.optimiser=adamw",
    )
    manifest = json.loads((run / "bundle/manifest.json").read_text())
    assert (manifest["agent"]["review"], manifest["reviews_changes"]) == ("after", True)
    load(run, "agent.review=before")
    with pytest.raises(UserError, match="not taught to review changes"):
        load(finished_run, "agent.review=before")
