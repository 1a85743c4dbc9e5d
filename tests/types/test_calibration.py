import pytest

from misstep.types.calibration import Calibration


def test_an_overconfident_critic_is_brought_to_its_real_accuracy():
    said_solved = [(0.9999, True)] * 80 + [(0.9999, False)] * 20
    said_failed = [(0.0001, False)] * 90 + [(0.0001, True)] * 10
    fitted = Calibration.fit(said_solved + said_failed)
    assert fitted.confidence(0.9999, is_solved=True) == pytest.approx(0.8, abs=0.02)
    assert fitted.confidence(0.9999, is_solved=False) == pytest.approx(0.9, abs=0.02)


def test_a_few_right_verdicts_do_not_make_it_certain():
    assert 0.5 < Calibration.fit([(1.0, True), (0.0, False)]).confidence(1.0, True) < 0.8
