import pytest

from misstep.algorithms import examples as module
from misstep.algorithms.examples import Examples
from misstep.algorithms.expert_iteration import expert_samples
from scenes import FORGETFUL, RIGHT, play, shop, shop_task

TASK, TOWEL = shop_task(solution=RIGHT), RIGHT.replace("mug", "towel")


def verdicts(unit):
    seen = ((example.prompt[-1]["content"].partition("next call: ")[2], example.text) for example in unit)
    return [(call.split("\n")[0], verdict) for call, verdict in seen if call]


def test_a_wrong_change_is_taught_beside_the_right_call_of_the_same_tool():
    runner = shop("agent.review=auto")
    (wrong, held), (right, passed), *rest = verdicts(
        Examples(runner).pair(TASK, play(runner, TASK, TOWEL), "k")
    )
    assert (held, passed, wrong.replace("towel", "mug")) == ("hold", "run", right)
    assert [verdict for _, verdict in rest] == ["run", "run"]
    assert not verdicts(Examples(runner).pair(TASK, play(runner, TASK, FORGETFUL), "k"))


def test_nothing_of_the_kind_is_taught_by_default():
    runner = shop()
    assert not verdicts(Examples(runner).pair(TASK, play(runner, TASK, TOWEL), "k"))


def test_both_roles_learn_to_go_on_from_a_held_change_and_nothing_is_undone(monkeypatch):
    monkeypatch.setattr(module, "HELD_SHARE", 1)
    monkeypatch.setattr(module, "REPAIRED_SHARE", 0)
    runner = shop("agent.review=before")
    examples, failure = Examples(runner), play(runner, TASK, TOWEL)
    [repair], (_, review, *_) = examples.repair(TASK, failure), examples.pair(TASK, failure, "k")
    assert all("held it back" in example.prompt[-1]["content"] for example in (repair, review))
    assert "mug" in repair.text and "towel" not in repair.text
    assert "step: 3\ncause: wrong_argument\nnext: replan\nadvice: add mug, ship Rome" in review.text


@pytest.mark.parametrize("has_checklist", [True, False])
def test_every_group_of_an_rl_step_teaches_its_wrong_change(has_checklist):
    runner = shop("agent.review=before", "train.failure_lessons=0", f"agent.checklist_first={has_checklist}")
    groups = [[play(runner, TASK, RIGHT), play(runner, TASK, TOWEL)]] * 3
    taught = expert_samples(groups, [TASK] * 3, Examples(runner), "k")["critic"]
    assert [verdict for _, verdict in verdicts(taught)].count("hold") == 3


def test_a_critic_with_no_checklist_learns_from_the_rollouts_of_every_group():
    runner = shop("train.failure_lessons=0")
    groups = [[play(runner, TASK, plan) for plan in plans] for plans in ([RIGHT, TOWEL], [RIGHT], [TOWEL])]
    taught = expert_samples(groups, [TASK] * 3, Examples(runner), "k")["critic"]
    seen = [("towel" in e.prompt[-1]["content"], "verdict: solved" in e.text) for e in taught]
    assert seen == [(True, False), (False, True), (False, True), (True, False)]
