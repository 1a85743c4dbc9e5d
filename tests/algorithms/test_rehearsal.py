import pytest

from misstep import Task
from misstep.algorithms.examples import Examples
from misstep.algorithms.rehearsal import Rehearsal, spread
from misstep.checks.tasks import check
from misstep.data.tasks import Splits
from misstep.types.settings import Format
from talk import runner_of, spoken

TASK = Task(goal="Delete the email from Ben.", solution=['search("Ben")', "delete($1[0].email_id)"])


def rehearsal(form=Format.NATIVE):
    runner = runner_of(form=form, agent={"checklist_first": True}, system="Ours.")
    runner.local, runner.splits = (), Splits([TASK] * 4, [], [], 4)
    check(runner)
    return Rehearsal(Examples(runner), 6)


@pytest.fixture(scope="module")
def retold():
    return rehearsal()


def test_a_value_is_left_out_of_the_goal_asked_for_and_then_used(retold):
    question, search, delete, _, whole = retold.for_planner()[0]
    assert "Ben" not in str(spoken(question.prompt)) and question.message.text.endswith("sender?")
    assert (spoken(whole.prompt), whole.message) == ([("user", TASK.goal)], search.message)
    assert [turn.is_choice for turn in (question, delete, whole)] == [True, False, True]
    assert "Ben" in search.prompt[-1]["content"]
    assert [turn.message.calls[0].arguments for turn in (search, delete)] == [
        {"sender": "Ben"},
        {"email_id": "m52"},
    ]


def test_most_questions_stand_alone_beside_the_whole_goal_under_the_tasks_own_system_prompt(retold):
    question, whole = retold.for_planner()[1]
    assert (bool(question.message.calls), bool(whole.message.calls)) == (False, True)
    assert question.prompt[0] == whole.prompt[0] and whole.prompt[0]["content"] == "Ours."


def test_talk_gets_words_and_a_question_about_a_result_gets_no_change(retold):
    _, _, [talk], _, _, [search, report] = retold.for_planner()
    assert (talk.message.calls, talk.prompt[0]["content"], len(talk.prompt[0]["tools"])) == ([], "Ours.", 2)
    assert "email id" in search.prompt[-1]["content"]
    assert (report.message.text, report.message.calls) == ("The email id is m52.", [])


def test_the_critic_is_taught_to_pass_them(retold):
    asked, talk, report = retold.for_critic()
    assert [unit[0].text for unit in (asked, talk, report)] == ["delete", "answer", "answer"]
    assert all("verdict: solved" in unit[1].text for unit in (asked, talk, report))
    assert "earlier: Delete the email" in asked[1].prompt[1]["content"]


def test_the_plan_format_has_no_rehearsal_and_extra_units_are_spread_out():
    assert rehearsal(Format.PLAN).for_planner() == []
    assert spread([[1], [2], [3], [4]], [[8], [9]]) == [[1, 8], [2], [3, 9], [4]]
