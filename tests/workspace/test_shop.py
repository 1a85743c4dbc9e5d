import os

import pytest

from misstep import Task, plugins
from misstep.checks.tasks import check
from misstep.config.reader import read_config
from misstep.rollouts.runner import RolloutRunner
from scenes import OPEN, ROOT, play, shop, shop_task

generate = plugins.load(f"{ROOT}/rollouts/shop_tasks.py:generate", "tasks")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
@pytest.mark.slow
def test_every_shipped_config_passes_check(path):
    if path.stem.startswith("workbench") and not os.environ.get("WORKBENCH_DIR"):
        pytest.skip("WORKBENCH_DIR is not set")
    findings = check(RolloutRunner(read_config(path, ["allow_code=true"])))
    assert len(findings.tools) >= {"coding": 1, "helpdesk": 7, "mcp": 4, "textworld": 1}.get(path.stem, 12)
    assert not [warning for warning in findings.warnings if "also training" in warning]


def test_test_tasks_have_wordings_and_combinations_of_their_own():
    from shop_wordings import OPENINGS, WORDINGS

    for options in [OPENINGS, *WORDINGS.values()]:
        assert len(set(options)) == len(options) == 12
    splits = shop().splits
    train, dev, test = (
        {frozenset(kinds) for task in part if len(kinds := dict(task.setup["ticket"]["requests"])) > 1}
        for part in (splits.train, splits.dev, splits.test)
    )
    assert len(test) > 20
    assert not test & (train | dev)
    assert sum(task.solution is not None for task in splits.train) == 24


def test_every_task_can_be_solved_in_six_steps_and_none_by_doing_nothing():
    runner = shop()
    for row in generate("test", 120):
        task = Task(**row)
        if task.solution:
            assert play(runner, task, "\n".join(task.solution)).success
            assert len(task.solution) <= 6
        else:
            name = task.setup["ticket"]["name"]
            assert play(runner, task, OPEN.replace("Ana", name), "", 'cannot("shipped")').success
            assert not play(runner, task, 'cannot("a guess")').success
        assert not play(runner, task, "").success


def test_an_old_coupon_shows_only_as_an_error_and_can_be_repaired():
    task, add = shop_task([("redeem", "WIN")], coupon="OLD"), 'redeem($1, "WIN")'
    episode = play(shop(), task, OPEN + add, "", f"remove_coupon($1)\n{add}")
    assert "remove_coupon first" in episode.steps[2].error
    assert episode.success
