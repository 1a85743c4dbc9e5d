import json

import pytest

from misstep.agents.spec import RolloutSpec
from misstep.algorithms.examples import Examples
from misstep.algorithms.sft_dataset import SftDataset
from misstep.checks.tasks import check
from misstep.core.errors import UserError
from misstep.eval.conversations import whole_tasks
from scenes import Scripted, runner_for


class Tab:
    def reset(self):
        self.total = 0

    def add(self, amount: int) -> int:
        if amount > 9:
            raise ValueError("too much")
        self.total += amount
        return self.total


TASK = {
    "id": "t",
    "goal": "add 2",
    "solution": "add(2)",
    "followups": [{"goal": "and 3", "solution": "add(3)"}],
}


def suite_with(tmp_path, task):
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    tasks = [f"{key}={tmp_path}/tasks.jsonl" for key in ("tasks", "dev_tasks", "eval_tasks")]
    return runner_for(Tab, "strategy=plan_solve", *tasks)


def test_a_follow_up_is_a_task_that_starts_where_the_solutions_before_it_end(tmp_path):
    runner, planner = suite_with(tmp_path, TASK), Scripted("add(3)")
    check(runner)
    _, second = runner.splits.train
    [episode] = runner.run([RolloutSpec(second)], {"planner": planner})
    assert planner.prompts[0].endswith("earlier: add 2\nadd(amount=2) -> 2\nnow: and 3")
    assert (second.id, episode.steps[0].result, episode.success) == ("t#2", 5, True)


def test_the_warm_start_keeps_a_conversations_turns_in_one_batch(tmp_path):
    [unit] = SftDataset(Examples(suite_with(tmp_path, TASK))).for_planner(epochs=1, repair_count=0)
    assert [example.text for example in unit] == ["1. add(2)", "1. add(3)"]


def test_earlier_turns_are_cut_before_the_goal_is(tmp_path):
    runner, planner = suite_with(tmp_path, TASK), Scripted("add(3)")
    runner.run([RolloutSpec(runner.splits.train[1])], {"planner": planner})
    tight = Scripted("add(3)", context=len(planner.prompts[0]) - 10)
    runner.run([RolloutSpec(runner.splits.train[1])], {"planner": tight})
    assert tight.prompts[0].endswith("int)\nand 3")


@pytest.mark.parametrize(
    ("plans", "solved"),
    [
        (["add(1)\nadd(99)", "add(1)\nadd(0)", "add(3)"], 0),
        (["add(99)", "add(2)", "add(3)"], 1),
        (["add(2)", "add(4)"], 0),
    ],
)
def test_a_whole_task_is_played_on_the_agents_own_earlier_work(tmp_path, plans, solved):
    runner, planner = suite_with(tmp_path, TASK), Scripted(*plans)

    def run(jobs):
        return runner.run(jobs, {"planner": planner})

    found = whole_tasks(run([RolloutSpec(runner.splits.test[0])]), run)["conversations"]
    assert (found["success"], found["n"]) == (solved, 1)
    assert ("add(amount=99) -> error: too much\nadd(amount=2)" in planner.prompts[-1]) == bool(solved)


def test_a_broken_solution_is_reported_with_its_turn(tmp_path):
    runner = suite_with(tmp_path, TASK | {"followups": [{"goal": "and 30", "solution": "add(30)"}]})
    with pytest.raises(UserError, match=r"tasks.jsonl:1, turn 2: solution step 1"):
        check(runner)
