import importlib
import random
from collections import Counter

from misstep import Task, plugins
from misstep.config.reader import read_config
from misstep.rollouts.runner import RolloutRunner
from scenes import ROOT, play

as_task = plugins.load(f"{ROOT}/rollouts/bfcl_turns.py:as_task", "tasks")
entries = plugins.load(f"{ROOT}/rollouts/bfcl_data.py:entries", "tasks")
CONFIG = ROOT / "configs/bfcl-multi-turn.yaml"


def test_the_checker_agrees_with_bfcls_own_on_right_and_altered_turns():
    runner, rng, verdicts = RolloutRunner(read_config(CONFIG)), random.Random(0), Counter()
    for entry in entries("multi_turn_base")[::4]:
        if not (row := as_task(entry)):
            continue
        official = importlib.import_module("bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker")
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
