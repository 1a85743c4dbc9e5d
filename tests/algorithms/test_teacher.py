import json

import pytest

from endpoint import endpoint
from misstep import Task, UserError
from misstep.agents.spec import RolloutSpec
from misstep.algorithms.examples import Examples
from misstep.algorithms.solution_search import SolutionSearch
from misstep.algorithms.teacher import Teacher
from misstep.backends.allowance import Allowance, Paid
from misstep.checks.tasks import check
from misstep.data.tasks import Splits
from misstep.types.settings import Format
from scenes import RIGHT, Scripted, shop, shop_task
from talk import DELETE, EMAILS, FAILED, SEARCH, Talker, call, runner_of

WRONG = call("delete", email_id="m41")
CALL_PRICE = 110 / 1e6


def bens_is_gone(task, env, answer):
    return env.emails.keys() == EMAILS.keys() - {"m52"}


def expert(body):
    """It goes on from whatever it is shown, in words and calls at once."""
    if "tools" not in body:
        return FAILED
    seen = [m["content"] for m in body["messages"] if m["role"] == "tool"]
    if not any("m52" in text for text in seen):
        name, arguments = "search", {"sender": "Ben"}
    elif seen[-1] != "ok":
        name, arguments = "delete", {"email_id": "m52"}
    else:
        return "It is gone."
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": "Let me see.", "tool_calls": [{"id": "1", "type": "function", "function": function}]}


def search(server, path, first, student, form=Format.NATIVE, budget=1.0, roles=("large_planner",), tasks=1):
    role = {"url": server.url, "model": "big", "input_price": 1, "output_price": 1, "retries": 0}
    runner = runner_of(
        form=form, checker=bens_is_gone, roles=dict.fromkeys(roles, role), train={"max_edits": 0}
    )
    goals = [Task(goal=f"Delete Ben's email{'!' * number}") for number in range(tasks)]
    runner.config.system = "Be brief."
    runner.splits, runner.local = Splits(goals, [], [], 1), ()
    runner.config.roles, kept = {}, runner.config.roles
    check(runner)
    runner.config.roles = kept
    del runner.remote
    allowance = Allowance(path / "teacher.jsonl", budget)
    policies = {name: Paid(policy, allowance) for name, policy in runner.remote.items()}
    examples = Examples(runner)
    teacher = Teacher(
        examples, policies, lambda specs: runner.run(specs, {"planner": student}), lambda f: f()
    )
    groups = [runner.run([RolloutSpec(task, task.id, max_turns=1)], {"planner": first()}) for task in goals]
    return SolutionSearch(examples, teacher=teacher).solutions(groups, "key"), teacher, allowance


def careless():
    return Talker(SEARCH, WRONG, "Done.")


SOLUTION = ['search(sender="Ben")', "delete(email_id=$1[0].email_id)"]


def test_the_teacher_takes_the_first_wrong_step_again_and_the_student_goes_on(tmp_path):
    with endpoint(expert) as server:
        [solved], _, paid = search(server, tmp_path, careless, Talker("Deleted."))
    assert (solved.solution, solved.reply, paid.calls) == (SOLUTION, "Deleted.", 1)
    [request] = server.requests
    assert [message["role"] for message in request["messages"]] == ["system", "user", "assistant", "tool"]
    assert request["tools"][0]["function"]["description"].endswith("The newest comes last.")


def test_it_finishes_what_the_student_cannot_and_the_students_stray_look_up_is_not_taught(tmp_path):
    with endpoint(expert) as server:
        first = lambda: Talker(call("search", sender="Ana"), WRONG, "Done.")  # noqa: E731
        [solved], _, paid = search(server, tmp_path, first, Talker("Done."))
    assert (solved.solution, paid.calls, len(server.requests)) == (SOLUTION, 3, 3)


def test_a_student_that_writes_plans_learns_from_a_teacher_that_calls_tools(tmp_path):
    with endpoint(expert) as server:
        first = lambda: Scripted('1. delete("m41")')  # noqa: E731
        [solved], *_ = search(server, tmp_path, first, None, Format.PLAN)
    assert solved.solution == SOLUTION


@pytest.mark.parametrize(("repair", "kept"), [((SEARCH, DELETE, "Done."), 1), (("No.",), 0)])
def test_its_reflection_is_kept_only_if_the_repair_succeeds(tmp_path, repair, kept):
    with endpoint(expert) as server:
        both = ("large_planner", "large_critic")
        [solved], teacher, _ = search(server, tmp_path, lambda: Talker("Done."), Talker(*repair), roles=both)
    assert (solved.solution, len(teacher.reflections)) == (SOLUTION, kept)
    assert all(example.text == FAILED for example in teacher.reflections)


def test_no_call_is_paid_for_twice_even_after_a_kill(tmp_path):
    with endpoint(expert) as server:
        search(server, tmp_path, careless, Talker("Done."))
        with (tmp_path / "teacher.jsonl").open("a") as file:
            file.write('{"key": "cut')
        [solved], _, paid = search(server, tmp_path, careless, Talker("Done."))
    assert (solved.solution, len(server.requests), paid.spent) == (SOLUTION, 1, pytest.approx(CALL_PRICE))


def test_calls_at_once_stay_within_the_budget_even_if_each_ran_to_its_limit(tmp_path):
    with endpoint(expert, delay=0.02) as server:
        solutions, _, paid = search(server, tmp_path, careless, Talker("Done."), budget=0.0065, tasks=12)
    assert 0 < len([*filter(None, solutions)]) == len(server.requests) < 12
    assert paid.has_refused and server.most == 1
    assert paid.spent + server.requests[0]["max_completion_tokens"] / 1e6 <= 0.0065


def test_a_teacher_that_is_down_costs_nothing_and_stops_nothing(tmp_path):
    with endpoint(lambda body: (500, {})) as server:
        solutions, teacher, paid = search(server, tmp_path, careless, Talker("Done."))
    assert (solutions, paid.spent) == ([None], 0)
    assert "did not answer" in teacher.problem


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "needs a teacher"),
        (["roles.large_planner={url: 'http://127.0.0.1:9/v1', model: m}"], "has no price"),
    ],
)
def test_a_budget_needs_a_teacher_with_a_price(overrides, message):
    with pytest.raises(UserError, match=message):
        check(shop("train.teacher_budget=1", *overrides))


def test_sentences_around_a_hosted_models_plan_do_not_void_it():
    with endpoint(lambda body: f"Sure, here is the plan:\n{RIGHT}\nThat ships it.") as server:
        runner = shop("strategy=plan_solve", *server.role("planner"))
        [episode] = runner.run([RolloutSpec(shop_task())], runner.remote)
    assert (episode.success, len(episode.attempts)) == (True, 1)
