"""The critic's review of a change before it runs."""

from dataclasses import replace

import pytest

from misstep.agents.spec import RolloutSpec
from misstep.checks.config import check_role_settings
from misstep.core.errors import UserError
from misstep.rollouts.metrics import measure
from misstep.types.routing import Routing
from scenes import RIGHT, SOLVED, Scripted, failed, shop, shop_task, turn
from talk import DELETE, SEARCH, TASK, Talker, call, converse, runner_of

TOWEL = RIGHT.replace("mug", "towel")
REPAIR = '4. add($1, "mug")\n5. ship($1, "Rome")'


class Guard(Scripted):
    """It holds back any change that names `wrong`, and passes a log in which `needed` has run."""

    def __init__(self, wrong, needed, refusal="hold", move="replan", **more):
        super().__init__(**more)
        self.wrong, self.needed, self.refusal, self.move = wrong, needed, refusal, move

    async def complete(self, requests):
        self.batches.append(list(requests))
        return [turn("critic", self._say(r.prompt[-1]["content"]), r.prompt) for r in requests]

    def _say(self, seen):
        if "next call: " in seen:
            return self.refusal if self.wrong in seen.partition("next call: ")[2] else " Run."
        return SOLVED if self.needed in seen else failed(self.move)


def shopping(*overrides, critic=None, **changes):
    runner, critic = shop("agent.review=before", *overrides), critic or Guard("towel", "5. ship")
    policies = {"planner": Scripted(TOWEL, REPAIR), "critic": critic}
    [episode] = runner.run([RolloutSpec(shop_task(), **changes)], policies)
    return runner, episode


def statuses(episode):
    return [(step.tool, step.status) for step in episode.steps if not step.read_only]


def test_a_wrong_change_never_runs_and_the_planner_is_sent_back():
    _, episode = shopping()
    assert statuses(episode) == [("unlock", "ok"), ("add", "held"), ("add", "ok"), ("ship", "ok")]
    assert (episode.success, episode.cost.tool_calls) == (True, 4)
    assert measure([episode])["held_rate"] == 1
    assert not shopping("agent.review=after")[1].success


def test_reads_are_not_reviewed_and_the_critic_sees_the_values_and_the_policy():
    shopping("system=No towels.", critic=(critic := Guard("towel", "5. ship")))
    asked = [prompt for prompt in critic.prompts if "next call: " in prompt]
    assert [prompt.partition("next call: ")[2].partition("(")[0] for prompt in asked] == [
        "unlock",
        "add",
        "add",
        "ship",
    ]
    assert (
        "No towels." in asked[1] and "2. unlock($1) -> " in asked[1] and "$1" not in asked[1].split("\n")[-2]
    )


@pytest.mark.parametrize("refusal", ["hold", "", "Do not run it.", "running late", SOLVED])
def test_only_a_plain_run_lets_a_change_through(refusal):
    _, episode = shopping(critic=Guard("towel", "5. ship", refusal))
    assert statuses(episode)[1] == ("add", "held")


@pytest.mark.parametrize(
    ("overrides", "context", "stop"),
    [(["agent.max_tokens=5"], 10**9, "out_of_budget"), ([], 5, "out_of_context")],
)
def test_a_change_that_cannot_be_reviewed_is_held(overrides, context, stop):
    _, episode = shopping(*overrides, critic=Guard("nothing", "", context=context))
    assert (statuses(episode), episode.stop, episode.changed) == ([("unlock", "held")], stop, False)


def test_a_replay_holds_the_same_change_with_no_model():
    runner, episode = shopping()
    [again] = runner.run([RolloutSpec.after(episode.model_validate_json(episode.model_dump_json()))], {})
    assert (statuses(again), again.cost.tokens) == (statuses(episode), episode.cost.tokens)


@pytest.mark.parametrize("changes", [{"max_turns": 3}, {"strategy": "blind_retry"}, {"review": "after"}])
def test_training_and_controls_with_no_critic_hold_nothing(changes):
    assert statuses(shopping(**changes)[1])[1] == ("add", "ok")


def test_a_task_is_handed_over_untouched_and_the_large_model_is_not_held():
    runner, wrong = runner_of(agent={"review": "before"}), call("delete", email_id="m41")
    critic = Guard("delete", "never", move="escalate")
    alone = converse(runner, Talker(wrong), critic=critic)
    assert (alone.stop, alone.changed) == ("escalated", False)
    spec = replace(RolloutSpec.after(alone), routing=Routing())
    [handed] = runner.run([spec], {"critic": critic, "large_planner": Talker(SEARCH, DELETE, "Done.")})
    assert handed.success


def test_the_review_reads_what_the_user_has_just_said():
    runner, critic = runner_of(agent={"review": "before"}), Guard("nothing", "delete")
    task = TASK.model_copy(update={"user": "You want m52 gone."})
    converse(
        runner,
        Talker("Which one?", DELETE, "Done."),
        task,
        critic=critic,
        user=Talker("Only m52.", "###STOP###"),
    )
    assert "said: Which one?\nuser: Only m52.\nnext call: delete" in critic.prompts[0]


def test_a_strategy_with_no_critic_is_refused():
    with pytest.raises(UserError, match="`react` has no critic"):
        check_role_settings(shop("agent.review=before", "strategy=react"))
