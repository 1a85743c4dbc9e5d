import pytest

from misstep.types.calibration import Calibration, Weighing, Weights


def test_an_overconfident_critic_is_brought_to_its_real_accuracy():
    said_solved = [(0.9999, True)] * 80 + [(0.9999, False)] * 20
    said_failed = [(0.0001, False)] * 90 + [(0.0001, True)] * 10
    fitted = Calibration.fit(said_solved + said_failed)
    assert fitted.confidence(0.9999, is_solved=True) == pytest.approx(0.8, abs=0.02)
    assert fitted.confidence(0.9999, is_solved=False) == pytest.approx(0.9, abs=0.02)


def test_a_few_right_verdicts_do_not_make_it_certain():
    assert 0.5 < Calibration.fit([(1.0, True), (0.0, False)]).confidence(1.0, True) < 0.8


def cases(*rows):
    return [(Weighing(critic=critic, planner=planner), truth) for critic, planner, truth in rows]


def test_the_role_that_tells_success_from_failure_gets_the_weight():
    rows = [(critic, planner, planner > 0) for critic in (-3, 3) for planner in (-2, -1, 1, 2)] * 3
    weights = Weights.fit(cases(*rows))
    assert weights.planner > 1 and weights.critic == pytest.approx(0, abs=1e-6)


def test_a_role_that_seems_to_count_against_itself_is_left_out():
    weights = Weights.fit(cases(*[(-3, 1, True), (3, -1, False)] * 6))
    assert (weights.critic, weights.planner > 0) == (0, True)


@pytest.mark.parametrize(("solved_repairs", "is_doubted"), [(2, True), (10, False)])
def test_repairs_that_often_fail_are_doubted_and_others_get_no_bonus(solved_repairs, is_doubted):
    first, repair = (Weighing(critic=1, planner=0, is_repair=flag) for flag in (False, True))
    weights = Weights.fit(
        [(first, n < 24) for n in range(30)] + [(repair, n < solved_repairs) for n in range(10)]
    )
    assert weights.chance(first) > 0.5
    assert (weights.chance(repair) < 0.5) if is_doubted else weights.repair == 0
