from itertools import groupby

import pytest

from misstep.algorithms.advantages import is_flat, plan_advantages, reflection_advantages
from scenes import FORGETFUL, OPEN, RIGHT, SOLVED, failed, pieces, play, shop, shop_task

MUG, ROME = 'add($1, "mug")', 'ship($1, "Rome")'


def credit(*plans, task=None, overrides=()):
    runner = shop(*overrides)
    return plan_advantages([play(runner, task or shop_task(), plan) for plan in plans], 0, runner.rubric)


def runs(member):
    """The text in stretches of equal advantage."""
    tokens = zip(pieces(member.turn.text), member.advantages, strict=True)
    return [
        ("".join(t for t, _ in run), round(a, 4)) for a, run in groupby(tokens, key=lambda token: token[1])
    ]


def at_first_difference(first, second):
    tokens = zip(pieces(first.turn.text), pieces(second.turn.text), strict=False)
    index = next(i for i, (a, b) in enumerate(tokens) if a != b)
    return first.advantages[index], second.advantages[index]


def test_advantages_are_the_outcome_plus_the_step_against_the_same_state():
    right, forgetful = credit(RIGHT, FORGETFUL)
    # Outcomes are 1 and 0. After the third step one goes on (1) and the other stops short (-0.25).
    assert runs(right) == [(FORGETFUL, 0.5), ("\n4. " + ROME, 0.5 + 0.625), ("", 0.5)]
    assert runs(forgetful) == [(FORGETFUL, -0.5), ("", -0.5 - 0.625)]


def test_tokens_after_the_first_wrong_step_get_nothing():
    _, wrong = credit(RIGHT, RIGHT.replace("mug", "hat"))
    assert runs(wrong)[1:] == [('\n3. add($1, "hat")', -1.0), ("\n4. " + ROME, 0.0)]


def test_step_credit_teaches_a_group_in_which_every_attempt_fails():
    plans = (FORGETFUL, OPEN + "3. cancel($1)")
    better, worse = at_first_difference(*credit(*plans))
    assert better > 0 > worse
    assert is_flat(credit(*plans, overrides=["rewards.steps=0"]))


def test_a_group_of_equal_attempts_is_flat():
    assert is_flat(credit(*[FORGETFUL] * 7))


def test_a_shared_step_is_not_blamed_for_what_came_after_it():
    for member in credit(FORGETFUL, OPEN + "3. fly($1)"):
        assert runs(member)[0] == (OPEN.rstrip(), 0.0)


@pytest.mark.parametrize("quitting", ["", 'cannot("too hard")', '1. find_order("Ana")', OPEN.rstrip()])
@pytest.mark.parametrize("trying", [RIGHT, OPEN + '3. add($1, "hat")', OPEN + "3. fly()"])
def test_quitting_scores_below_trying(trying, quitting):
    tried, gave_up = at_first_difference(*credit(trying, quitting))
    assert tried > gave_up


def test_declining_scores_above_trying_when_the_task_cannot_be_done():
    task = shop_task([("unsupported", None)])
    declined, tried = at_first_difference(*credit('cannot("no tool")', RIGHT, task=task))
    assert declined > tried


@pytest.mark.parametrize(
    "detour", [f'remove($1, "mug")\n{MUG}', MUG, "view($1)", 'find_order("Ana")', "unlock($1)"]
)
def test_undoing_repeating_or_padding_scores_below_going_straight_on(detour):
    straight, padded = at_first_difference(*credit(f"{FORGETFUL}\n{ROME}", f"{FORGETFUL}\n{detour}\n{ROME}"))
    assert straight > padded


def test_failing_in_order_to_repair_scores_below_solving_it_first_time():
    runner = shop()
    group = [
        play(runner, shop_task(), RIGHT, SOLVED),
        play(runner, shop_task(), FORGETFUL, failed(), ROME, SOLVED),
    ]
    assert all(episode.success for episode in group)
    first_time, repaired = plan_advantages(group, 0, runner.rubric)
    assert min(first_time.advantages) > 0 > max(repaired.advantages)


@pytest.mark.parametrize("habit", [SOLVED, failed(), failed("escalate")])
def test_a_critic_with_one_answer_scores_below_a_truthful_one(habit):
    runner = shop()

    def total(plan, reflection):
        return runner.rubric.total(
            play(runner, shop_task(), plan, reflection, ROME).attempts[0].rewards["critic"]
        )

    margins = [
        total(plan, truth) - total(plan, habit) for plan, truth in ((RIGHT, SOLVED), (FORGETFUL, failed()))
    ]
    assert min(margins) >= 0
    assert sum(margins) > 0


def test_advice_that_leads_to_a_repair_gets_the_most_credit():
    runner = shop()
    group = [
        play(runner, shop_task(), FORGETFUL, failed(advice="Rome"), ROME),
        play(runner, shop_task(), FORGETFUL, failed(advice="hurry"), "view($1)"),
    ]
    helpful, _ = reflection_advantages(group, 0, runner.rubric)
    assert runs(helpful)[1:] == [("Rome", 0.25)]
