"""The report must not credit what did nothing, and must not rest on tasks that leaked or went missing."""

import json
import shutil

import pytest

from endpoint import endpoint
from misstep import Episode, Task, read_episodes
from misstep.eval.summary import answers, remarks, sentence
from misstep.rollouts.metrics import measure
from misstep.rollouts.rates import paired


def graded(results, turns=1):
    """Each result stands for a conversation, whose turns all go the same way. None is left out."""
    first = [Task(goal=str(number), followups=["more"] * (turns - 1)) for number in range(len(results))]
    episodes = []
    for task, result in zip(first, results, strict=True):
        for _ in range(turns):
            episodes.append(Episode(task=task, success=result, excluded="down" * (result is None)))
            task = task.next_turn([]) if task.followups else task
    return episodes


def test_turns_of_one_conversation_narrow_no_interval():
    after, before = [True] * 14 + [False] * 6, [True] * 9 + [False] * 11
    assert measure(graded(after, 5))["ci95"] == pytest.approx(measure(graded(after))["ci95"])
    assert paired(graded(after, 5), graded(before, 5))["ci95"] == pytest.approx(
        paired(graded(after), graded(before))["ci95"]
    )


@pytest.mark.parametrize(("missing", "word"), [(0, "better"), (2, "better"), (12, "inconclusive")])
def test_too_many_tasks_left_out_make_a_comparison_inconclusive(missing, word):
    comparison = paired(graded([True] * 50 + [None] * missing), graded([False] * (50 + missing)))
    said = sentence({"arm": "a", "baseline": "b"} | comparison)
    assert said.endswith(f"{word}.") and (f"{missing} tasks left out" in said) == bool(missing)


def scored(scores):
    return [Episode(task=Task(goal="g"), success=score == 1, score=score) for score in scores]


@pytest.mark.parametrize(
    ("after", "before", "ending"),
    [
        ([0.8] * 50, [0.2] * 50, "+0.600 in score (+0.528 to +0.626), better."),
        ([0.2] * 50, [0.8] * 50, "worse."),
        ([0.8, 0.2] * 25, [0.2, 0.8] * 25, "inconclusive."),
        ([0.9] * 50, [1.0] * 15 + [0.0] * 35, "inconclusive."),  # Higher scores, but fewer successes.
        ([1.0] * 50, [0.0] * 50, "), better."),
    ],
)
def test_partial_credit_decides_a_comparison(after, before, ending):
    said = sentence({"arm": "a", "baseline": "b"} | paired(scored(after), scored(before)))
    assert said.endswith(ending) and ("in score" in said) == (after[0] < 1)


def test_training_that_only_raises_the_score_is_said_to_help():
    played = {"base": scored([0.1] * 50), "warm_start": scored([0.1] * 50), "trained": scored([0.7] * 50)}
    comparisons = [
        {"arm": arm, "baseline": baseline} | paired(played[arm], played[baseline])
        for arm, baseline in [("warm_start", "base"), ("trained", "warm_start")]
    ]
    arms = {arm: measure(episodes) for arm, episodes in played.items()}
    training, _ = answers({"step": 8, "arms": arms, "comparisons": comparisons})
    assert training.word == "Yes" and "the trained model 0.0% (score 0.70)" in training.reason


@pytest.mark.slow
def test_a_run_keeps_its_split_when_tasks_are_edited(cli, finished_run, tmp_path):
    def goals(run):
        return sorted(episode.task.goal for episode in read_episodes(run / "episodes/eval-trained.jsonl"))

    run, tasks = shutil.copytree(finished_run, tmp_path / "run"), tmp_path / "tasks.jsonl"
    rows = map(json.loads, (finished_run.parent / "tasks.jsonl").read_text().splitlines())
    tasks.write_text("\n".join(json.dumps(row | {"goal": f"Please: {row['goal']}"}) for row in rows))
    for _ in ("with its record of the split", "and without, as version 1 wrote it"):
        assert cli("eval", run, f"tasks={tasks}")["leaked"] == 0
        assert goals(run) == goals(finished_run)
        (run / "split.json").unlink(missing_ok=True)


@pytest.mark.slow
def test_testing_on_the_training_tasks_shows_nothing(cli, project):
    same = [f"eval_tasks={project.parent}/tasks.jsonl", "train.max_steps=0", "strategy=plan_solve"]
    results = cli("train", project, f"output_dir={project.parent}/run", *same)
    assert all("test tasks were trained on" in answer.reason for answer in answers(results))


@pytest.mark.slow
def test_rl_with_no_rewards_gets_no_credit(cli, project):
    names = ("plan_noise", "reflection_noise", "steps", "format", "success")
    zero = [*(f"rewards.{name}.weight=0" for name in names), "strategy=plan_solve", "train.max_steps=2"]
    results = cli("train", project, f"output_dir={project.parent}/run", *zero)
    assert results["step"] == 2
    assert "RL's part: none" in answers(results)[0].reason


@pytest.mark.slow
def test_a_useless_critic_is_not_said_to_help(cli, project):
    """The planner is perfect and its tools have faults, so any retry beats a single attempt."""
    rows = map(json.loads, (project.parent / "tasks.jsonl").read_text().splitlines())
    plans = {row["goal"]: "\n".join(row["solution"]) for row in rows}
    with endpoint(lambda body: plans[body["messages"][-1]["content"].splitlines()[0]]) as server:
        settings = [*server.role("planner", trained="true"), "faults.transient=0.3", "train.max_steps=0"]
        settings += ["eval.max_tasks=20", "eval.controls=[first_attempt, blind_retry, shuffled_advice]"]
        results = cli("train", project, f"output_dir={project.parent}/run", *settings)
    assert results["arms"]["blind_retry"]["success"] > results["arms"]["first_attempt"]["success"]
    assert answers(results)[1].word in ("No", "Inconclusive")


def test_the_report_says_where_the_critic_decides_nothing():
    weights = {"verdict": [0.0, 1.0, 0.5], "change": [0.3, 1.0, 0.5], "erred": [0.0, 0.0, -1.0]}
    assert remarks({"step": 1, "weights": weights}) == [
        "The critic got no weight on dev tasks in deciding whether an attempt is solved."
    ]
