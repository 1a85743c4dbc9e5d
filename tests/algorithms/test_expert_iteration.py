from types import SimpleNamespace

from misstep.algorithms.examples import Examples
from misstep.algorithms.expert_iteration import expert_samples
from misstep.algorithms.solution_search import SolutionSearch
from misstep.types.reflection import parse_reflection
from scenes import FORGETFUL, OPEN, RIGHT, Scripted, play, shop, shop_task

WRONG = RIGHT.replace("mug", "hat")


def lessons(plans, hinted, task=None, overrides=()):
    runner, task = shop(*overrides), task or shop_task()
    group = [play(runner, task, plan) for plan in plans]
    return taught(runner, group, {"planner": hinted})


def taught(runner, group, policies):
    search = SolutionSearch(Examples(runner), lambda jobs: runner.run(jobs, policies))
    solutions = search.solutions([group], "key")
    examples = expert_samples([group], solutions, search.examples, "key")
    return SimpleNamespace(examples=examples, guided=bool(solutions[0]))


def test_a_plan_found_with_a_hint_is_taught_without_the_hint():
    hinted = Scripted(FORGETFUL, "view(1)", WRONG)
    found = lessons(["view(1)"], hinted, overrides=["train.failure_lessons=0"])
    hints = [prompt.rpartition("missing_step: ")[2] for prompt in hinted.prompts]
    assert hints == ["add mug, ship Rome", *["ship Rome"] * 4]
    [example] = found.examples["planner"]
    assert (example.prompt[1]["content"], example.text, found.guided) == (shop_task().goal, RIGHT, 1)


def test_no_plan_is_taught_unless_the_checker_passes_it():
    found = lessons([WRONG], Scripted(WRONG))
    assert (found.examples["planner"], found.guided) == ([], 0)


def test_no_hint_is_needed_where_a_sample_or_a_solution_works():
    hinted = Scripted(WRONG)
    for plans, task in (([WRONG, RIGHT], None), ([WRONG], shop_task(solution=RIGHT.split("\n")))):
        assert lessons(plans, hinted, task).examples["planner"][0].text == RIGHT
    assert not hinted.prompts


def test_a_plan_that_every_sample_wrote_is_not_taught_again():
    assert lessons([RIGHT, RIGHT], Scripted()).examples["planner"] == []


def test_a_task_that_cannot_be_done_teaches_declining():
    found = lessons([RIGHT], Scripted(), shop_task([("unsupported", None)]))
    assert [example.text for example in found.examples["planner"]] == ['1. cannot("no tool for that")']


def test_a_failure_teaches_the_critic_its_review_and_the_planner_its_repair():
    found = lessons([FORGETFUL, RIGHT], Scripted())
    assert {parse_reflection(example.text).cause for example in found.examples["critic"]} == {
        None,
        "missing_step",
    }
    assert [example.text for example in found.examples["planner"]] == [RIGHT, OPEN + '3. ship($1, "Rome")']


def test_a_broken_solution_teaches_a_review_and_a_repair_where_every_sample_was_right():
    found = lessons([RIGHT, RIGHT], Scripted(), overrides=["train.broken_share=1"])
    assert {parse_reflection(example.text).verdict for example in found.examples["critic"]} == {
        "solved",
        "failed",
    }
    [repair] = found.examples["planner"]
    assert " -> " in repair.prompt[1]["content"]


def test_the_critic_is_taught_every_task_that_it_should_give_up_on():
    found = lessons([RIGHT], Scripted(RIGHT), shop_task(shipped=True), ["train.failure_lessons=0"])
    assert [parse_reflection(example.text).next for example in found.examples["critic"]] == ["give_up"]


def test_a_failing_reset_costs_a_lesson_and_not_the_run(monkeypatch):
    runner = shop()
    group = [play(runner, shop_task(), plan) for plan in (FORGETFUL, RIGHT)]
    monkeypatch.setattr(runner.environments.factory, "reset", lambda *_, **__: 1 / 0)
    found = taught(runner, group, {})
    [review] = found.examples["critic"]  # The success is graded already, and needs no replay.
    assert (found.examples["planner"], parse_reflection(review.text).is_solved) == ([], True)


def test_every_task_teaches_its_checklist():
    found = lessons([RIGHT, RIGHT], Scripted(), overrides=["agent.checklist_first=true"])
    assert [example.text for example in found.examples["critic"]] == ["add mug; ship Rome"]
