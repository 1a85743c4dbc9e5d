import pytest

from chats import calls, result, says, user, write_log
from misstep import Task, UserError
from misstep.agents.spec import RolloutSpec
from misstep.backends.endpoints import remote_policies
from misstep.checks.tasks import check
from misstep.data.tasks import Splits
from misstep.eval.fitting import prospects_of
from misstep.types.episode import Stop
from misstep.types.routing import Routing
from scenes import FORGETFUL, SOLVED, Scripted, shop, shop_task
from talk import DELETE, SEARCH, TASK, Talker, call, runner_of, spoken, together

WRONG = call("delete", email_id="m41")
DOUBTING = Routing(threshold=0, change_threshold=0.7)
"""A scripted turn has a probability of 0.82, and two have 0.67."""


def play(runner, routing, task=TASK, **policies):
    return runner.run([RolloutSpec(task, routing=routing)], {**runner.remote, **policies})[0]


@pytest.mark.parametrize("small", [(SEARCH, WRONG), (call("search", sender="Eva"), together(SEARCH, WRONG))])
def test_a_doubted_change_never_runs_and_the_large_model_gets_the_look_ups(small):
    runner, large = runner_of(strategy="react"), Talker(DELETE, "Done.")
    episode = play(runner, DOUBTING, planner=Talker(*small), large_planner=large)
    assert (episode.success, episode.route, episode.stop) == (True, "handed_over", Stop.FINISHED)
    assert "m52" in spoken(large.prompts[0])[-1][1] and "m41" not in str(large.prompts[0])
    [replayed] = runner.run([RolloutSpec.after(episode)], {})
    assert (replayed.steps, replayed.stop) == (episode.steps, episode.stop)


def test_only_the_first_change_can_be_handed_over():
    large = Talker("No.")
    episode = play(
        runner_of(strategy="react"), DOUBTING, planner=Talker(DELETE, WRONG, "Done."), large_planner=large
    )
    assert (len(episode.steps), large.prompts) == (3, [])
    assert episode.change_confidence == pytest.approx(0.82, abs=0.01)


def test_a_doubted_change_runs_where_nobody_can_take_over():
    assert play(runner_of(strategy="react"), DOUBTING, planner=Talker(SEARCH, DELETE, "Done.")).success


def test_a_finished_episode_can_be_played_again_as_a_hand_over():
    runner = shop()
    small = play(runner, None, shop_task(), planner=Scripted(FORGETFUL), critic=Scripted(SOLVED))
    large = Scripted('2. unlock($1)\n3. add($1, "mug")\n4. ship($1, "Rome")')
    [handed] = runner.run([RolloutSpec.after(small, routing=DOUBTING)], {"large_planner": large})
    assert (small.success, handed.success) == (False, True)
    assert large.prompts[0].endswith('1. find_order("Ana") -> 3')


def log(*keys, goal=TASK.goal, replies=True):
    made = [m for key in keys for m in (calls((key, "delete", {"email_id": key})), result(key, "null"))]
    return {
        "messages": [user(goal), *made, *[says("Gone.")] * replies],
        "usage": {"prompt_tokens": 900, "completion_tokens": 90},
    }


def replaying(tmp_path, *logs):
    role = {"model": "big", "logs": str(write_log(tmp_path / "log.jsonl", *logs)), "output_price": 1e6}
    return runner_of(strategy="react", roles={"large_planner": role}, agent={"max_attempts": 1})


def test_a_replay_makes_all_the_first_logs_calls_past_errors_and_costs_what_they_did(tmp_path):
    runner = replaying(tmp_path, log("x", "y", "m52"), log("m52"))
    [episode] = runner.run([RolloutSpec(TASK, route="large")], runner.remote)
    assert ([step.ok for step in episode.steps], episode.success) == ([False, False, True, True], True)
    assert (episode.cost.remote_calls, episode.cost.money) == (
        4,
        pytest.approx(episode.cost.completion_tokens),
    )
    assert episode.cost.money > 90
    [again] = runner.run([RolloutSpec.after(episode)], {})
    assert (again.steps, again.cost, again.reply) == (episode.steps, episode.cost, "Gone.")


def test_a_log_that_was_cut_short_claims_no_success(tmp_path):
    runner = replaying(tmp_path, log("m52", replies=False))
    assert runner.run([RolloutSpec(TASK, route="large")], runner.remote)[0].status == "partially completed"


@pytest.mark.parametrize(("small", "solved", "large_calls"), [(SEARCH, True, 2), (WRONG, False, 0)])
def test_a_replay_answers_only_a_task_that_is_untouched(tmp_path, small, solved, large_calls):
    episode = play(replaying(tmp_path, log("m52")), Routing(threshold=2), planner=Talker(small, "Done."))
    assert (episode.success, episode.cost.remote_calls) == (solved, large_calls)


def test_a_task_is_not_handed_to_a_large_model_whose_logs_fail_on_its_kind(tmp_path):
    kinds = {"Delete": "m52", "Shred": "m41"}
    logs = [log(key, goal=f"{verb} Ben's email {n}.") for verb, key in kinds.items() for n in range(21)]
    runner = replaying(tmp_path, *logs)
    tasks = [Task(goal=each["messages"][0]["content"], solution=TASK.solution) for each in logs]
    runner.splits = Splits(tasks[1:-1], [], [], 0)
    routing = Routing(threshold=0, change_threshold=0.55, prospects=prospects_of(runner))
    routes = [
        play(runner, routing, task, planner=Talker(SEARCH, DELETE, "Done.")).route
        for task in (tasks[0], tasks[-1])
    ]
    assert routes == ["handed_over", "small"]
    assert "shred" not in routing.model_dump_json().lower()


def test_a_task_with_no_log_is_left_out_and_not_failed(tmp_path):
    runner = replaying(tmp_path, log("m52", goal="Something else."))
    [episode] = runner.run([RolloutSpec(TASK, route="large")], runner.remote)
    assert (episode.is_measured, episode.excluded) == (
        False,
        "`roles.large_planner.logs` has no log of this task",
    )
    runner.splits = Splits([Task(goal="Something else.", answer="x")], [], [TASK], 2)
    with pytest.raises(UserError, match="no log of any test task"):
        check(runner)


def test_a_replay_cannot_be_served(tmp_path):
    with pytest.raises(UserError, match=r"only logs.*Give it a `url`"):
        remote_policies(replaying(tmp_path, log("m52")).config)
