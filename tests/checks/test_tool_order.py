from misstep import Task
from misstep.checks.tasks import check
from misstep.data.tasks import Splits
from talk import runner_of


def test_a_bundles_tools_are_in_the_order_that_training_shows_them():
    runner = runner_of(strategy="react")
    runner.config.roles, runner.local = {}, ()
    tasks = [
        Task(goal="Delete m41.", solution=['delete("m41")'], tools=tools) for tools in (["delete"], None)
    ]
    runner.splits = Splits(tasks, [], [], 2)
    assert [*check(runner).tools] == ["search", "delete"]
