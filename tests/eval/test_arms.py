import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from misstep import read_episodes
from misstep.run_folder import RunFolder
from misstep.train import schedule

pytestmark = pytest.mark.slow

CONTROLS = [
    "first_attempt",
    "blind_retry",
    "no_critic",
    "untrained_critic",
    "shuffled_advice",
    "supervised_only",
]


def planner(folder):
    return torch.cat([t.flatten() for t in load_file(folder / "planner/adapter_model.safetensors").values()])


def test_every_control_runs_on_the_same_tasks_and_those_that_train_do_so_once(cli, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    asked = [f"eval.controls={json.dumps(CONTROLS)}", "eval.broken_plans=2", "faults.transient=0.2"]
    before, trained = planner(run / "bundle"), (run / "episodes/eval-trained.jsonl").read_text()
    results = cli("eval", run, *asked)
    assert {c["baseline"] for c in results["comparisons"] if c["arm"] == "trained"} == {
        "warm_start",
        *CONTROLS,
    }
    played = {arm: list(read_episodes(run / f"episodes/eval-{arm}.jsonl")) for arm in ["trained", *CONTROLS]}
    assert len({tuple((e.task.id, e.faults) for e in own) for own in played.values()}) == 1
    # Training the controls leaves the run's own adapters as they were, on disk and in the trained arm.
    assert torch.equal(before, planner(run / "bundle"))
    assert [e.turns[0].ids for e in played["trained"]] == [
        json.loads(e)["turns"][0]["ids"] for e in trained.split("\n")[:-1]
    ]
    assert not any(e.reflections for e in played["no_critic"])
    assert all(e.reflections[0].verdict for e in played["untrained_critic"])
    assert results["arms"]["trained"]["broken_plans"]["repair_at"].keys() == {"1", "3", "5"}

    stages = [
        {line["stage"] for line in RunFolder(run / f"controls/{name}-4").metrics()} for name in CONTROLS[2::3]
    ]
    assert stages == [{"warm_start_planner", "rl", "dev"}, {"rl", "dev"}]
    supervised = [
        line for line in RunFolder(run / "controls/supervised_only-4").metrics() if "reward" in line
    ]
    assert all(line["planner/lessons"] and "planner/entropy" not in line for line in supervised)
    assert cli("eval", run, *asked)["arms"] == results["arms"]
    assert "Training the control" not in cli.stderr


def test_a_deadline_gives_as_many_steps_as_fit_and_does_not_count_pauses(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    deadline, done = schedule.Deadline(100, SimpleNamespace(on_main=lambda find: find())), 0
    while done < deadline.steps:
        clock.now += 10 if done < 5 else 2
        done += 1
        deadline.after(done)
        with deadline.paused():
            clock.now += 1000
    assert done == 30
