import pytest

from misstep import Task, tool
from misstep.core.errors import UserError
from misstep.rollouts.rescore import rescore
from scenes import OPEN, RIGHT, SOLVED, failed, play, runner_for, shop, shop_task


class Till:
    def reset(self):
        self.paid = 0

    @tool(read_only=True)
    def total(self) -> int:
        return self.paid

    def pay(self, amount: int) -> None:
        self.paid += amount


def at_till(fault, *texts):
    runner = runner_for(Till, f"faults.{fault}=1", checker=lambda task, env, answer: env.paid == 5)
    return play(runner, Task(goal="pay 5"), *texts, faults="key")


@pytest.mark.parametrize(
    ("fault", "cause", "move"),
    [
        ("timeout", "transient", "retry"),
        ("rate_limit", "transient", "retry"),
        ("transient", "transient", "retry"),
        ("empty", "transient", "retry"),
        ("lasting", "impossible", "give_up"),
    ],
)
def test_a_fault_is_never_held_against_the_planner_and_the_truth_says_what_to_do(fault, cause, move):
    episode = play(shop(f"faults.{fault}=1"), shop_task(), RIGHT, failed(), faults="key")
    truth = episode.attempts[0].truth
    assert {step.outcome for step in episode.steps} == {"faulted"}
    assert (episode.excluded, truth.step, truth.cause, truth.next) == ("", 1, cause, move)
    assert "fault" not in episode.turns[1].prompt[1]["content"]


def test_faults_follow_the_key_and_the_tool_whatever_the_plan_and_strike_at_their_rate():
    runner = shop("faults.transient=0.25")

    def struck(plan, key):
        return [step.tool for step in play(runner, shop_task(), plan, faults=key).steps if step.fault]

    keys = [str(number) for number in range(60)]
    plain, padded = ([struck(plan, key) for key in keys] for plan in (OPEN, OPEN + "view($1)"))
    assert plain == [[name for name in own if name != "view"] for own in padded]
    assert 7 <= plain.count(["find_order"]) <= 24
    assert not any(struck(RIGHT, "") for _ in range(5))


@pytest.mark.parametrize("fault", ["transient", "empty", "timeout", "rate_limit"])
def test_a_retry_gets_past_a_passing_fault_and_the_episode_replays(fault):
    runner = shop(f"faults.{fault}=0.3")
    retry = failed("retry", cause="transient").replace("none", "1")
    tried = (play(runner, shop_task(), RIGHT, faults=str(key)) for key in range(200))
    keys = (episode.faults for episode in tried if episode.steps[0].fault)

    def retried(key):
        episode = play(runner, shop_task(), RIGHT, retry, faults=key)
        return episode if episode.success else None

    episode = next(filter(None, map(retried, keys)))
    assert [attempt.turn for attempt in episode.attempts] == [0, None]
    assert rescore([episode], runner.config, replay=True)[0].steps == episode.steps


def test_a_change_that_times_out_takes_effect_once_and_is_not_made_again():
    episode = at_till("timeout", "pay(5)", failed(), "pay(5)", SOLVED)
    assert [step.status for step in episode.steps] == ["unknown", "unknown"]
    assert episode.success


def test_a_refused_call_has_no_effect():
    assert not at_till("rate_limit", "pay(5)").success


def test_a_stale_read_gives_what_was_true_at_the_start():
    before, _, after = at_till("stale", "total()\npay(5)\ntotal()").steps
    assert [(step.result, step.fault) for step in (before, after)] == [(0, None), (0, "stale")]


def test_rates_that_add_up_to_more_than_one_are_refused():
    with pytest.raises(UserError, match="add up to 1 or less"):
        shop("faults.empty=0.6", "faults.timeout=0.6")
