import pytest

from misstep.algorithms.groups import Rollouts
from misstep.train.alerts import after_dev, after_step
from misstep.train.checkpoints import State
from scenes import FORGETFUL, RIGHT, SOLVED, failed, play, shop, shop_task


def episode(*texts, cut=False):
    played = play(shop(), shop_task(), *texts)
    played.turns[0].cut = cut
    return played


def titles(*steps):
    state = State()
    return [[title for title, _ in after_step(state, step, {"flat_groups": 0}, 7)] for step in steps]


@pytest.mark.parametrize(
    ("plan", "cut", "title"),
    [
        (FORGETFUL, True, "Plans never stop"),
        ("", False, "Plans stop at once"),
        ('cannot("no")', False, "Plans stop at once"),
    ],
)
def test_collapsed_plans_raise_an_alert_after_three_steps_in_a_row(plan, cut, title):
    bad, good = Rollouts([episode(plan, cut=cut)]), Rollouts([episode(FORGETFUL)])
    assert titles(bad, bad, good, bad, bad, bad) == [[], [], [], [], [], [title]]


def test_a_constant_verdict_raises_an_alert_only_when_the_truth_varied():
    def reviews(*pairs):
        return Rollouts(branches=[episode(*pair) for pair in pairs])

    constant = reviews((RIGHT, SOLVED), (FORGETFUL, SOLVED))
    assert titles(constant, Rollouts(), constant, constant)[-1] == ["The verdict is constant"]
    for sound in (reviews((RIGHT, SOLVED), (RIGHT, SOLVED)), reviews((RIGHT, SOLVED), (FORGETFUL, failed()))):
        assert not any(titles(sound, sound, sound))


@pytest.mark.parametrize(("late_reward", "dev", "alerts"), [(0.8, 0.3, 1), (0.8, 0.6, 0), (0.3, 0.3, 0)])
def test_reward_rising_while_dev_success_falls_raises_an_alert(late_reward, dev, alerts):
    state = State(dev_success={0: 0.5, 4: dev}, rewards={1: 0.4, 2: 0.4, 3: late_reward, 4: late_reward})
    assert len(list(after_dev(state))) == alerts
