import pytest

from misstep.algorithms.advantages import TurnAdvantages, is_flat
from misstep.algorithms.branching import at_forks
from misstep.types.episode import Turn


def forks(*samples):
    """Each sample is a text with a token for each letter, and one advantage for them all."""
    group = [
        TurnAdvantages(Turn(role="planner", text=t, ids=[*map(ord, t)]), [a] * len(t)) for t, a in samples
    ]
    return at_forks(group)


def test_only_the_token_at_which_samples_part_is_credited():
    right, wrong = forks(("abcd", 0.5), ("abxd", -0.5))
    assert (right.advantages, wrong.advantages) == ([0, 0, 0.5, 0], [0, 0, -0.5, 0])


def test_a_right_choice_is_not_blamed_for_a_later_wrong_one():
    _, went_wrong_later, wrong_at_once = forks(("ab", 1), ("ax", 0), ("yz", 0))
    assert went_wrong_later.advantages[0] > 0 > went_wrong_later.advantages[1]
    assert wrong_at_once.advantages[0] < 0 == wrong_at_once.advantages[1]


@pytest.mark.parametrize("right", [1, 4, 7])
def test_a_fork_counts_by_how_often_it_was_taken_wrongly(right):
    group = forks(*[("a", 1)] * right, *[("b", 0)] * (8 - right))
    pushes = [member.advantages[0] for member in group]
    assert (sum(pushes[:right]), sum(pushes)) == pytest.approx((1 - right / 8, 0))


def test_choices_of_equal_worth_teach_nothing():
    assert is_flat(forks(("ab", 0.3), ("ac", 0.3), ("a", 0.3)))
