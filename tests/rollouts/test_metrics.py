import random

import pytest

from misstep import Episode, Task
from misstep.rollouts.metrics import measure
from misstep.rollouts.rates import paired, wilson
from scenes import FORGETFUL, RIGHT, SOLVED, failed, play, shop, shop_task


def test_wilson_matches_newcombes_worked_example():
    assert wilson(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)


def test_the_paired_interval_covers_the_true_gain_about_95_times_in_100():
    rng = random.Random(0)
    episode = {solved: Episode(task=Task(goal="g"), success=solved) for solved in (True, False)}
    covered = 0
    for _ in range(1000):
        draws = rng.choices([(True, True), (True, False), (False, True), (False, False)], [4, 2, 1, 3], k=100)
        low, high = paired([episode[a] for a, _ in draws], [episode[b] for _, b in draws])["ci95"]
        covered += low <= 0.1 <= high
    assert 930 <= covered <= 970


def test_so_does_the_interval_of_a_gain_in_score():
    def drawn(low, high):
        return [Episode(task=task, success=False, score=rng.uniform(low, high)) for _ in range(100)]

    rng, task = random.Random(0), Task(goal="g")
    intervals = [paired(drawn(0.1, 1), drawn(0, 0.9))["score"]["ci95"] for _ in range(300)]
    assert 0.92 <= sum(low <= 0.1 <= high for low, high in intervals) / 300 <= 0.99


def test_the_critics_measures_count_what_they_say():
    scripts = [
        (RIGHT, SOLVED),
        (FORGETFUL, SOLVED),
        (FORGETFUL, failed()),
        (FORGETFUL, "?"),
        ("fly()", failed()),
    ]
    found = measure([play(shop(), shop_task(), *script) for script in scripts])
    assert (found["success"], found["false_success"], found["solved_recall"]) == (0.2, 0.5, 1.0)
    assert (found["silent_mistakes"], found["silent_mistakes_caught"]) == (3, pytest.approx(1 / 3))


def test_rescues_harms_and_the_critics_accuracy_are_counted():
    runner, task = shop(), shop_task(solution=RIGHT)
    invented = SOLVED.replace("add mug: 3", "gift wrap: 3").replace("4", "9")
    found = measure(
        [
            play(runner, task, FORGETFUL, failed(), '4. ship($1, "Rome")', SOLVED),
            play(runner, task, RIGHT, failed(), "5. cancel($1)", SOLVED),
            play(runner, task, RIGHT, SOLVED),
            play(runner, task, FORGETFUL, failed(), "4. view($1)", failed(), '5. ship($1, "Rome")', invented),
        ]
    )
    assert (found["success_within"], found["first_revision_gain"]) == ([0.5, 0.5, 0.75], 0)
    assert (found["rescue_rate"], found["harm_rate"], found["false_success"]) == (1, 0.5, 0.25)
    assert (found["verdict_accuracy"], found["step_accuracy"], found["cause_accuracy"]) == (0.75, 0.5, 0.5)
    assert (found["groundedness"], found["model_calls_per_solved"]) == (14 / 16, 16 / 3)
    assert 0.2 < found["brier"] < 0.25


def test_a_wrong_change_is_a_failure_that_leaves_the_state_changed():
    undone = '1. find_user("Ana")\n2. subscribe($1)\n3. unsubscribe($1)'
    plans = [RIGHT, FORGETFUL, '1. find_order("Ana")', undone]
    assert measure([play(shop(), shop_task(), plan) for plan in plans])["wrong_change_rate"] == 0.25
    assert measure([Episode(task=Task(goal="g"), success=False)])["wrong_change_rate"] is None


def test_auroc_ranks_solved_attempts_against_failed_ones_and_counts_a_tie_as_half():
    def auroc(*scripts):
        return measure([play(shop(), shop_task(), *script) for script in scripts])["verdict_auroc"]

    assert auroc((RIGHT, SOLVED), (FORGETFUL, failed()), (FORGETFUL, SOLVED)) == 0.75
    assert auroc((RIGHT, failed()), (FORGETFUL, SOLVED)) == 0
    assert auroc((RIGHT, SOLVED)) is None
