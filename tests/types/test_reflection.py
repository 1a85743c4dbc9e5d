import pytest
from hypothesis import given
from hypothesis import strategies as st

from misstep.types.reflection import Next, parse_reflection
from scenes import SOLVED, failed


@pytest.mark.parametrize("text", [SOLVED, failed()])
def test_a_well_formed_reflection_renders_back_to_its_text(text):
    reflection = parse_reflection(text)
    assert not reflection.problem
    assert str(reflection) == text


def test_the_score_is_the_probability_of_being_solved():
    reflection = parse_reflection(failed())
    reflection.confidence = 0.9
    assert (reflection.is_solved, reflection.score, reflection.feedback) == (
        False,
        pytest.approx(0.1),
        "ship Rome",
    )


def test_a_failed_verdict_cannot_finish():
    reflection = parse_reflection(failed("finish"))
    assert reflection.next is Next.REPLAN
    assert "contradicts" in reflection.problem


def test_a_second_verdict_is_ignored():
    assert not parse_reflection(failed() + "\nverdict: solved").is_solved


def test_evidence_must_come_first():
    assert parse_reflection("verdict: solved\nevidence: a: 1\nnext: finish").problem == "fields out of order"


@given(st.text())
def test_unreadable_text_never_counts_as_solved(text):
    reflection = parse_reflection(text)
    assert reflection.problem
    assert reflection.next is not Next.FINISH
