from misstep import Task
from talk import DELETE, SEARCH, TASK, Talker, call, converse, runner_of


def milestones(task, *replies):
    return converse(runner_of(strategy="react"), Talker(*replies, "Done."), task).attempts[0].milestones


def test_a_milestone_names_an_id_only_if_the_goal_does():
    assert "delete" in milestones(TASK, SEARCH, DELETE)
    assert "delete m52" in milestones(TASK.model_copy(update={"goal": "Delete m52."}), DELETE)


def test_calls_that_share_a_name_are_all_needed():
    task = Task(goal="Delete Ana's emails.", solution=['delete("m41")', 'delete("m63")'])
    first, last = (call("delete", email_id=key) for key in ("m41", "m63"))
    assert [milestones(task, *calls)["delete"] for calls in ([first], [last], [first, last])] == [
        False,
        False,
        True,
    ]
