"""RL moves a tiny model the way that its rewards say, and the bundle keeps only what helps."""

import json
from dataclasses import replace
from statistics import fmean

import pytest
from safetensors.torch import load_file

from misstep import load, read_episodes
from misstep.backends.local import LocalPolicy
from misstep.eval.summary import answers
from misstep.run_folder import RunFolder
from misstep.train.rl import Reinforcement
from runs import ROLES
from scenes import SOLVED, failed

pytestmark = pytest.mark.slow

ONLY_TRAINING = ["eval.max_dev_tasks=0", "eval.max_tasks=1"]


def rl_steps(cli, project, name, *settings):
    cli("train", project, f"output_dir={project.parent / name}", *ONLY_TRAINING, *settings)
    return [line for line in RunFolder(project.parent / name).metrics() if line["stage"] == "rl"]


@pytest.mark.parametrize("sign", [1, -1])
def test_rl_raises_the_reward_and_lowers_it_if_the_advantage_is_flipped(
    cli, project, tiny, monkeypatch, sign
):
    # Half the tokens are rewarded: those on one side of a plane, which even a random output head can favour.
    sides = (load_file(f"{tiny}/model.safetensors")["lm_head.weight"][:, 0] > 0).tolist()
    (project.parent / "side.py").write_text(
        f"def reward(episode, attempt):\n    return {sides}[episode.turns[0].ids[0]]"
    )
    row = Reinforcement._row
    monkeypatch.setattr(
        Reinforcement,
        "_row",
        lambda *given: replace(own := row(*given), weights=[sign * w for w in own.weights]),
    )
    settings = ["rewards.plan_noise.function=side.py:reward", "rewards.format=0", "strategy=plan_solve"]
    settings += ["train.credit=outcome", "train.lesson_weight=0", "train.learning_rate=0.02"]
    settings += [
        "train.max_steps=5",
        "train.save_steps=5",
        "train.tasks_per_step=24",
        "train.num_generations=6",
    ]
    rewards = [line["reward"] for line in rl_steps(cli, project, "run", *settings, "agent.max_plan_tokens=1")]
    assert sign * (fmean(rewards[-2:]) - rewards[0]) > 0.1, rewards


def test_kl_is_measured_and_charged_against_the_warm_start(cli, project):
    settings = [
        "train.max_steps=2",
        "train.kl_steps=1",
        "train.lesson_weight=0",
        "warm_start.learning_rate=0.03",
    ]
    free, charged = (rl_steps(cli, project, f"beta-{b}", *settings, f"train.beta={b}") for b in (0, 100))
    for kl, loss in ((f"{role}/kl", f"{role}/loss") for role in ROLES):
        # Before the first update each role is its warm start, so only another reference could cost anything.
        assert charged[0][kl] == pytest.approx(0, abs=1e-7)
        assert charged[0][loss] == pytest.approx(free[0][loss], abs=1e-4)
        assert charged[1][loss] - free[1][loss] > 20 * charged[1][kl] > 0


def script_the_pair(project, monkeypatch, is_useful):
    """The planner solves every other task. A useful critic passes just those, and another everything."""
    rows = map(json.loads, (project.parent / "tasks.jsonl").read_text().splitlines())
    plans = {row["goal"]: "\n".join(row["solution"]) * (number % 2) for number, row in enumerate(rows)}
    written = LocalPolicy.turn

    def scripted(policy, request, completion):
        turn, plan = (
            written(policy, request, completion),
            plans.get(request.prompt[-1]["content"].split("\n")[0]),
        )
        review = SOLVED if plan or not is_useful(policy.adapter) else failed("escalate")
        said = review if request.role == "critic" else plan or 'answer("Done.")'
        return turn.model_copy(update={"text": said, "cut": False}) if policy.adapter else turn

    monkeypatch.setattr(LocalPolicy, "turn", scripted)


def has_reflections(run, arm):
    return any(episode.reflections for episode in read_episodes(run / f"episodes/eval-{arm}.jsonl"))


def test_the_warm_start_keeps_a_critic_that_helped_it_when_the_bundle_has_none(cli, project, monkeypatch):
    run = project.parent / "run"
    script_the_pair(
        project, monkeypatch, lambda name: name != "critic" or not (run / "checkpoint-0").exists()
    )
    results = cli("train", project, f"output_dir={run}", "train.max_steps=1", "eval.max_dev_tasks=8")
    assert (results["step"], has_reflections(run, "warm_start"), has_reflections(run, "trained")) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize("is_useful", [True, False])
def test_the_bundle_runs_without_a_critic_that_does_not_help(cli, project, monkeypatch, is_useful):
    script_the_pair(project, monkeypatch, lambda _: is_useful)
    run = project.parent / "run"
    results = cli("train", project, f"output_dir={run}", "train.max_steps=0", "eval.max_dev_tasks=8")
    assert has_reflections(run, "trained") is is_useful
    assert ("with_critic" not in results["arms"]) is is_useful
    episode = (pair := load(run)).solve("Hello.", f"{project.parent}/tools.py:Library")
    assert bool(episode.reflections) is is_useful
    if not is_useful:
        assert answers(results)[1].word == "No"
        assert "runs without the critic" in (run / "report.html").read_text()
        call = {"id": "1", "function": {"name": "find_member", "arguments": "{}"}}
        talk = [{"role": "user", "content": "Hello."}, {"role": "assistant", "tool_calls": [call]}]
        assert pair.review([*talk, {"role": "tool", "tool_call_id": "1", "content": "ok"}]).is_solved
