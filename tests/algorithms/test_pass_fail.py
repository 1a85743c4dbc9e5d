"""Learning where the checker says only pass or fail."""

from dataclasses import replace

import pytest

from misstep.agents.spec import scripted
from misstep.algorithms.advantages import is_flat
from misstep.algorithms.curriculum import Curriculum
from misstep.algorithms.examples import Examples
from misstep.algorithms.expert_iteration import expert_samples
from misstep.algorithms.groups import roll_out
from misstep.algorithms.sft_dataset import SftDataset
from misstep.algorithms.solution_search import SolutionSearch
from misstep.checks.tasks import check
from misstep.types.plan import render_plan, solution_plan
from misstep.types.reflection import parse_reflection
from scenes import FORGETFUL, OPEN, RIGHT, ROOT, Scripted, play, shop, shop_task, turn

TOWEL, OSLO = RIGHT.replace("mug", "towel"), RIGHT.replace("Rome", "Oslo")


def pass_fail(*overrides):
    runner = shop(f"checker={ROOT}/rewards/shop_checker.py:passes", "agent.checklist_first=true", *overrides)
    runner.splits.train[:] = [shop_task(solution=RIGHT, city="Bonn"), shop_task()]
    runner.splits.dev.clear()
    runner.splits.test.clear()
    check(runner)
    return runner


def searching(runner, planner=None):
    return SolutionSearch(Examples(runner), planner and (lambda jobs: runner.run(jobs, {"planner": planner})))


def found(search, *plans, task=None):
    group = [play(search.examples.runner, task or shop_task(), plan) for plan in plans]
    [solved] = search.solutions([group], "key")
    return solved and render_plan(solution_plan(solved))


class Obedient(Scripted):
    """It makes only the change that it is told to, with the goal's value if there is one."""

    async def complete(self, requests):
        self.batches.append(list(requests))
        tools = (request.prompt[1]["content"].rpartition("missing_step: ")[2] for request in requests)
        calls = ({"ship": 'ship($1, "Rome")', "add": 'add($1, "mug")'}.get(t, f"{t}($1)") for t in tools)
        return [turn("planner", f"{OPEN}3. {call}") for call in calls]


@pytest.mark.parametrize("plans", [[TOWEL, OSLO], [RIGHT + "\n5. cancel($1)"], [FORGETFUL, TOWEL]])
def test_attempts_that_all_fail_are_edited_into_one_that_passes(plans):
    assert found(searching(pass_fail()), *plans) == RIGHT
    assert found(searching(pass_fail("train.max_edits=0")), *plans) is None


def test_no_edit_is_tried_where_calls_have_real_effects():
    runner = pass_fail()
    runner.environments.is_rebuilt = False
    assert found(searching(runner, planner := Obedient()), TOWEL, OSLO) is None
    assert not planner.prompts


def test_a_tool_that_no_attempt_called_is_hinted_at():
    runner = pass_fail()
    for name in ("view", "find_user", "downgrade", "restore", "points", "redeem", "remove"):
        runner.environments.studied[name] = runner.environments.studied[name].model_copy(
            update={"routine": True}
        )
    assert found(searching(runner), FORGETFUL) is None
    assert found(searching(runner, planner := Obedient()), FORGETFUL) == RIGHT
    assert not any(prompt.endswith(("add", "unlock", "goal")) for prompt in planner.prompts)


def test_a_success_is_remembered_for_a_later_group_that_has_none():
    search = searching(pass_fail())
    assert found(search, OPEN + '3. view($1)\n4. add($1, "mug")\n5. ship($1, "Rome")') == RIGHT
    assert found(search, "view(1)") == RIGHT
    assert found(replace(search, found={}), "view(1)") is None


def test_a_found_success_labels_the_steps_of_a_group_that_all_failed():
    def group(*overrides):
        runner = pass_fail(
            "train.tasks_per_step=1", "train.num_generations=2", "train.critic_groups=0", *overrides
        )
        policies = {"planner": Scripted(TOWEL, OSLO)}
        return roll_out(
            1,
            [shop_task()],
            Curriculum(),
            searching(runner),
            lambda jobs: runner.run(jobs, policies),
            lambda f: f(),
        )

    assert is_flat(group("train.max_edits=0").groups["planner"][0])
    towel, oslo = (rollouts := group()).first
    assert [step.outcome for step in oslo.steps] == ["progress", "progress", "progress", "harmful"]
    assert oslo.steps[2].credit > 0 > towel.steps[2].credit
    assert not is_flat(rollouts.groups["planner"][0])
    truth = oslo.attempts[0].truth
    assert (truth.step, truth.cause, truth.advice) == (4, "wrong_argument", "ship Rome, undo ship Oslo")


def taught_to_critic(*plans, task=None):
    search = searching(runner := pass_fail())
    groups = [[play(runner, task or shop_task(), plan) for plan in plans]]
    return expert_samples(groups, search.solutions(groups, "key"), search.examples, "key")["critic"]


def test_the_checklist_is_read_off_the_success_and_leaves_out_what_only_enables():
    checklist, *reviews = taught_to_critic(FORGETFUL, RIGHT)
    assert checklist.text == "add mug; ship Rome"
    assert {parse_reflection(review.text).verdict for review in reviews} == {"solved", "failed"}


def test_with_no_success_the_critic_is_taught_only_what_it_should_give_up_on():
    assert taught_to_critic(FORGETFUL) == []
    [review] = taught_to_critic(RIGHT, task=shop_task(shipped=True))
    assert review.text.startswith("evidence: add mug: missing; ship Rome: missing")
    assert parse_reflection(review.text).next == "give_up"


def test_the_warm_start_teaches_hints_by_tool_and_never_the_bare_word_goal():
    runner, kept = pass_fail(), {}
    dataset, policies = SftDataset(Examples(runner)), {"planner": Scripted(TOWEL, OSLO)}
    hinted = {
        e.prompt[1]["content"].rpartition(": ")[2]: e.text for u in dataset.for_planner(1, 0) for e in u
    }
    assert hinted["ship"] == OPEN + '3. ship($1, "Rome")'
    units = dataset.for_critic(6, 4, lambda jobs: runner.run(jobs, policies), kept)
    assert [*kept] == [shop_task().fingerprint]
    assert [unit[0].text for unit in units].count("add mug; ship Rome") == 4
    assert not any("goal" in example.text for unit in units for example in unit)


def test_a_native_group_is_edited_labelled_and_taught_call_by_call(tiny_with_tools):
    search = searching(runner := pass_fail(f"model={tiny_with_tools}", "format=native"))
    group = runner.run([scripted(shop_task(), plan) for plan in (TOWEL, OSLO)], {})
    [solved] = search.solutions([group], "key")
    _, oslo = search.labelled(group, solved)
    assert [step.outcome for step in oslo.steps[2:4]] == ["progress", "harmful"]
    calls = [call for example in search.examples.plan(solved) for call in example.message.calls]
    assert [call.name for call in calls] == ["find_order", "unlock", "add", "ship"]
    assert [call.arguments for call in calls[2:]] == [
        {"order": 3, "item": "mug"},
        {"order": 3, "city": "Rome"},
    ]
