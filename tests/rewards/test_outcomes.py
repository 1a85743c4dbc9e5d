import pytest

from scenes import FORGETFUL, OPEN, RIGHT, failed, play, shop, shop_task

MUG, ROME = 'add($1, "mug")', 'ship($1, "Rome")'


@pytest.mark.parametrize(
    ("plan", "outcomes"),
    [
        (RIGHT, "progress progress progress progress"),
        (OPEN + f"view($1)\n{MUG}\n{MUG}", "progress progress neutral progress repeated"),
        (OPEN + f'add($1, "hat")\n{ROME}', "progress progress harmful progress"),
        (OPEN + f'{MUG}\nremove($1, "mug")\n{MUG}', "progress progress progress harmful repeated"),
        (f'find_order("Ana")\n{MUG}', "neutral failed"),
        (OPEN + "fly($1)", "neutral neutral invalid"),
        (OPEN + f'find_order("Ben")\nunlock($3)\n{MUG}', "progress progress neutral neutral progress"),
        ('cannot("no")', "failed"),
    ],
)
def test_every_step_gets_an_outcome_from_milestones_alone(plan, outcomes):
    steps = play(shop(), shop_task(), plan).steps
    assert " ".join(step.outcome for step in steps) == outcomes
    assert all(step.explanation for step in steps)


def test_a_repairs_success_does_not_flow_back_to_the_steps_it_uses():
    episode = play(shop(), shop_task(), OPEN, failed(), f"{MUG}\n{ROME}")
    assert episode.success
    assert [step.outcome for step in episode.steps] == ["neutral", "neutral", "progress", "progress"]


@pytest.mark.parametrize(
    ("plan", "step", "cause"),
    [
        (FORGETFUL, None, "missing_step"),
        (RIGHT.replace("Rome", "Oslo"), 4, "wrong_argument"),
        (RIGHT.replace("ship", "redeem"), 4, "wrong_tool"),
        (RIGHT + "\ncancel($1)", 5, "redundant_step"),
        (f'find_order("Ana")\n{MUG}\nunlock($1)', 2, "wrong_order"),
        (f'find_order("Ana")\n{MUG}', 2, "missing_step"),
        (f'find_order("Ana")\nview($1)\n{MUG}', 2, "wrong_tool"),
        (FORGETFUL + "\ndowngrade($1)", 4, "wrong_tool"),
    ],
)
def test_the_true_step_and_cause_come_from_the_solution(plan, step, cause):
    truth = play(shop(), shop_task(solution=RIGHT), plan).attempts[0].truth
    assert (truth.verdict, truth.step, truth.cause, truth.next) == ("failed", step, cause, "replan")


def test_a_cause_that_cannot_be_derived_is_left_out_of_the_reward():
    attempt = play(shop(), shop_task(), RIGHT.replace("Rome", "Oslo"), failed()).attempts[0]
    assert attempt.truth.cause is None
    assert "step" in attempt.rewards["critic"]
    assert "cause" not in attempt.rewards["critic"]


def test_harm_from_an_earlier_attempt_stays_the_first_wrong_step_until_it_is_undone():
    wrong = RIGHT.replace("mug", "hat")
    assert play(shop(), shop_task(), wrong, failed(), MUG).attempts[1].truth.step == 3
    assert play(shop(), shop_task(), wrong, failed(), f'remove($1, "hat")\n{MUG}').success
