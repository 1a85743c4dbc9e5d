import shutil

import pytest

from misstep import Task, plugins
from misstep.agents.spec import scripted
from misstep.config.reader import read_config
from misstep.rollouts.runner import RolloutRunner
from misstep.types.plan import render_plan, solution_plan
from scenes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("java"), reason="needs Java")]
games = plugins.load_module(f"{ROOT}/rollouts/textworld.py", "env")


def played(*pairs):
    runner = RolloutRunner(
        read_config(ROOT / "configs/textworld.yaml", ["format=plan-v1", "agent.tool_detail=full"])
    )
    return runner.run([scripted(task, plan) for task, plan in pairs], {})


def gold(task):
    return render_plan(solution_plan(task)).replace("\n...", "")


def test_games_that_share_one_engine_are_each_won_by_their_gold_path():
    tasks = [Task(**games.task_for(game, "train", 3)) for game in games.GAMES]
    episodes = played(*((task, gold(task)) for task in tasks))
    assert [(episode.score, episode.stop) for episode in episodes] == [(1, "ended")] * 4


def test_half_a_game_earns_its_score_and_an_unknown_command_lists_the_others():
    task = Task(**games.task_for("twc", "train", 3))
    [episode] = played((task, gold(task).rpartition("\n")[0] + '\n9. act("sing")'))
    assert (episode.score, episode.success) == (0.5, False)
    assert "look around" in episode.steps[-1].error


def test_only_the_first_hundred_training_games_have_a_gold_path():
    places = ("train", 99), ("train", 100), ("dev", 10_000), ("test", 20_000)
    assert ["solution" in games.task_for("sorting", *place) for place in places] == [
        True,
        False,
        False,
        False,
    ]
