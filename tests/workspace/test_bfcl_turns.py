import importlib
import random
from collections import Counter

import pytest

from misstep import Task, plugins
from misstep.config.reader import read_config
from misstep.rollouts.runner import RolloutRunner
from scenes import ROOT, play

pytestmark = pytest.mark.slow

bfcl = plugins.load_module(f"{ROOT}/rollouts/bfcl_turns.py", "tasks")
check = plugins.load(f"{ROOT}/rewards/bfcl_turns_checker.py:check", "checker")
entries = plugins.load(f"{ROOT}/rollouts/bfcl_data.py:entries", "tasks")
CONFIG = ROOT / "configs/bfcl-multi-turn.yaml"


@pytest.fixture
def official(monkeypatch):
    monkeypatch.syspath_prepend(bfcl.wheel())
    return importlib.import_module("bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker")


def test_the_checker_agrees_with_bfcls_own_on_right_and_altered_turns(official):
    runner, rng, verdicts = RolloutRunner(read_config(CONFIG)), random.Random(0), Counter()
    for entry in entries("multi_turn_base")[::4]:
        if not (row := bfcl.as_task(entry)):
            continue
        task = Task(**row)
        for _ in range(rng.randint(0, len(task.followups))):
            task = task.next_turn(["\n".join(task.solution)])
        right, truth = task.solution, entry["ground_truth"][: len(task.history) + 1]
        for index, calls in enumerate(
            [right, right[:-1], right[::-1], [*right, right[-1]], [*right, truth[0][0]]]
        ):
            episode = play(runner, task, "\n".join(calls))
            made = [[turn] for turn in [*truth[:-1], calls[: len(episode.steps)]]]
            verdict = official.multi_turn_checker(made, truth, entry, "multi_turn_base", f"try{index}")
            assert episode.success == verdict["valid"], (entry["id"], calls)
            verdicts[episode.success] += 1
    assert min(verdicts[True], verdicts[False]) > 50


def test_the_checker_agrees_with_bfcls_own_where_the_right_move_is_to_ask(official):
    runner, verdicts = RolloutRunner(read_config(CONFIG)), Counter()
    for entry in entries("multi_turn_miss_param")[::8]:
        task, truth = Task(**bfcl.as_task(entry, whole=True)), entry["ground_truth"]
        while task.solution:
            task = task.next_turn(task.solution)
        before, right = truth[: len(task.history)], task.followups[0].solution
        # The agent asks or guesses, and then does all, some or none of the work.
        for index, turns in enumerate(
            [([], right), ([], right[:-1]), (right, []), (right, right), (right[:1], right[1:])]
        ):
            turn, made = task, list(before)
            for calls in turns:
                episode = play(runner, turn, "\n".join(calls))
                made.append(calls[: len(episode.steps)])
                steps = [[calls] if calls else [] for calls in made]
                name = f"ask{index}_{len(made)}"
                verdict = official.multi_turn_checker(steps, truth[: len(made)], entry, "", name)
                assert episode.success == verdict["valid"], (entry["id"], made)
                turn = task.next_turn(made[-1])
            verdicts[episode.success] += 1
    assert min(verdicts[True], verdicts[False]) > 30


def test_miss_param_is_uncut_and_its_expected_calls_solve_every_turn():
    tasks, turns = [Task(**row) for row in bfcl.miss_param()], Counter()
    for task in tasks:
        (env := bfcl.Services()).reset(**task.setup)
        for calls in task.setup["expected"]:
            env.begin_turn()
            for call in calls:
                env.call_tool(*call)
            assert all(check(task, env, None).values()), task.id
            turns[bool(task.solution)] += 1
            task = task.next_turn([]) if task.followups else task
    assert (len(tasks), turns[True], turns[False]) == (200, 731, 203)
    held_out, trained = (
        {row["id"].rpartition("_")[2] for row in rows} for rows in (bfcl.miss_param_test(), bfcl.train())
    )
    assert len(held_out) > 30 and not held_out & trained


def test_no_scenario_is_in_two_splits_and_episodes_share_no_state():
    runner = RolloutRunner(read_config(CONFIG))
    train, test = (
        {t.id.partition("#")[0] for t in part} for part in (runner.splits.train, runner.splits.test)
    )
    assert len(test) > 30
    assert not train & test
    task = next(task for task in runner.splits.train if "mkdir" in task.solution[0])
    assert [play(runner, task, task.solution[0]).steps[0].ok for _ in range(2)] == [True, True]
    assert "exists" in play(runner, task, "\n".join(task.solution[:1] * 2)).steps[1].error
