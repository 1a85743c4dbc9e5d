import pytest

from misstep.core.errors import UserError
from misstep.rollouts.metrics import measure
from scenes import RIGHT, play, shop, shop_task


def with_reward(tmp_path, body):
    (tmp_path / "mine.py").write_text(f"def reward(episode, attempt):\n    {body}\n")
    return shop(
        f"rewards.mine.function={tmp_path}/mine.py:reward", "rewards.mine.weight=-0.5", "rewards.format=0"
    )


def test_a_users_reward_is_weighted_into_the_total_and_step_scores_are_not(tmp_path):
    runner = with_reward(tmp_path, "return len(episode.steps_of(attempt)), 'steps taken'")
    scores = play(runner, shop_task(), RIGHT).attempts[0].rewards["planner"]
    assert scores["mine"] == (4, "steps taken")
    assert runner.rubric.total(scores) == 1 - 0.5 * 4


@pytest.mark.parametrize("body", ["return None", "return float('nan')", "return 1 / 0", "return 'good'"])
def test_a_broken_reward_leaves_the_episode_out_of_training_and_its_grade_still_counts(tmp_path, body):
    episode = play(with_reward(tmp_path, body), shop_task(), RIGHT)
    assert episode.excluded.startswith("reward `mine`")
    found = measure([episode])
    assert (found["n"], found["excluded"], found["success"]) == (1, 0, 1.0)


def test_a_misspelt_reward_is_refused():
    with pytest.raises(UserError, match="Did you mean `verdict`"):
        shop("rewards.verdit=2")
