"""The critic's word, weighed against how sure the planner was."""

from dataclasses import replace

import pytest

from misstep.agents.spec import RolloutSpec
from misstep.rollouts.metrics import measure
from misstep.types.calibration import Calibration, Weights
from misstep.types.routing import confidence_in
from scenes import FORGETFUL, RIGHT, SOLVED, Scripted, failed, shop, shop_task, turn

BY_PLANNER = Weights(critic=0.0, planner=1.0, bias=0.0)
SURE, UNSURE = -0.001, -0.2


class Planner(Scripted):
    def __init__(self, text, *logprobs):
        super().__init__(text)
        self.logprobs = list(logprobs)

    async def complete(self, requests):
        [made], logprob = await super().complete(requests), self.logprobs.pop(0)
        return [made.model_copy(update={"logprobs": [logprob] * len(made.ids) if logprob else []})]


class Critic(Scripted):
    def __init__(self, review, word="run"):
        super().__init__()
        self.review, self.word = review, word

    async def complete(self, requests):
        [request] = requests
        return [turn("critic", self.word if "next call: " in request.prompt[-1]["content"] else self.review)]


def played(planner, critic, *overrides, **weights):
    runner = shop("agent.max_attempts=2", *overrides)
    spec = RolloutSpec(shop_task(), calibration=Calibration(**weights))
    return runner, runner.run([spec], {"planner": planner, "critic": critic})[0]


def test_success_is_not_claimed_for_work_that_is_more_likely_wrong():
    _, episode = played(Planner(FORGETFUL, UNSURE), Critic(SOLVED), verdict=BY_PLANNER)
    assert (episode.status, len(episode.attempts)) == ("partially completed", 1)
    assert episode.reflections[0].overruled and 0 < confidence_in(episode) < 0.5


def test_work_that_is_more_likely_right_is_not_redone():
    _, episode = played(Planner(RIGHT, SURE), Critic(failed()), verdict=BY_PLANNER)
    assert (episode.status, episode.success, len(episode.attempts)) == ("completed", True, 1)


@pytest.mark.parametrize(
    ("plan", "logprob", "review"),
    [(RIGHT + "\n5. view(99)", SURE, failed()), (RIGHT, SURE, failed("give_up")), (RIGHT, None, failed())],
)
def test_a_failure_stands_after_an_error_on_a_hopeless_task_and_with_no_probabilities(plan, logprob, review):
    weights = {"verdict": BY_PLANNER, "erred": BY_PLANNER}
    _, episode = played(Planner(plan, logprob, logprob), Critic(review), **weights)
    assert not episode.reflections[0].is_solved


@pytest.mark.parametrize(
    ("logprob", "word", "runs"), [(UNSURE, "run", False), (SURE, "hold", True), (SURE, "perhaps", False)]
)
def test_the_weights_decide_whether_a_change_runs_if_its_review_can_be_read(logprob, word, runs):
    _, episode = played(
        Planner(RIGHT, logprob), Critic(SOLVED, word), "agent.review=before", change=BY_PLANNER
    )
    assert episode.changed is runs


def test_a_critic_that_has_weight_can_fail_an_attempt_against_the_fit_but_not_hold_a_change():
    lenient = Weights(critic=0.1, planner=1.0, bias=5.0)
    _, episode = played(Planner(RIGHT, SURE, SURE), Critic(failed()), verdict=lenient)
    assert not episode.reflections[0].is_solved
    _, episode = played(Planner(RIGHT, SURE), Critic(SOLVED, "hold"), "agent.review=before", change=lenient)
    assert episode.changed


@pytest.mark.parametrize(("threshold", "runs"), [(0.5, False), (0.3, True)])
def test_a_change_is_held_below_the_fitted_threshold(threshold, runs):
    fit = {"change": Weights(critic=0.0, planner=0.0, bias=-0.4), "hold_below": threshold}
    _, episode = played(Planner(RIGHT, SURE), Critic(SOLVED), "agent.review=before", **fit)
    assert episode.changed is runs


def test_a_held_change_is_not_passed_off_as_nothing_to_do():
    weights = {"change": BY_PLANNER, "erred": BY_PLANNER}
    _, episode = played(Planner(RIGHT, UNSURE), Critic(SOLVED), "agent.review=before", **weights)
    assert (episode.changed, episode.status) == (False, "partially completed")


def test_a_held_change_is_not_let_through_for_being_repeated_with_confidence():
    planner = Planner('1. unlock(3)\n2. add(3, "towel")', UNSURE, SURE)
    _, episode = played(planner, Critic(failed()), "agent.review=before", change=BY_PLANNER)
    assert [step.status for step in episode.steps] == ["held", "held"]


@pytest.mark.parametrize("logprob", [SURE, UNSURE])
def test_a_replay_needs_no_weights_to_take_the_same_course(logprob):
    weights = {"verdict": BY_PLANNER, "change": BY_PLANNER}
    runner, episode = played(
        Planner(RIGHT, logprob, logprob), Critic(failed()), "agent.review=before", **weights
    )
    stored = type(episode).model_validate_json(episode.model_dump_json())
    [again] = runner.run([replace(RolloutSpec.after(stored), task=episode.task)], {})
    assert (again.stop, again.steps, again.reflections) == (episode.stop, episode.steps, episode.reflections)


def test_each_role_and_the_rules_are_measured_apart():
    right = played(Planner(RIGHT, SURE), Critic(SOLVED))[1]
    wrong = played(Planner(FORGETFUL, UNSURE), Critic(SOLVED.replace("; ship Rome: 4", "")))[1]
    measures = measure([right, wrong])
    assert (measures["planner_auroc"], measures["critic_auroc"]) == (1, 0)
    assert (measures["rules_verdict_accuracy"], measures["rules_step_accuracy"]) == (0.5, 0)


def test_only_a_repair_pays_the_weight_against_repairs():
    class Relenting(Critic):
        async def complete(self, requests):
            said, self.review = await super().complete(requests), SOLVED
            return said

    wary = Weights(critic=0.01, planner=0.0, bias=1.0, repair=2.0)
    _, at_once = played(Planner(RIGHT, SURE), Critic(SOLVED), verdict=wary)
    _, repaired = played(Planner('1. find_order("Ana")', SURE, SURE), Relenting(failed()), verdict=wary)
    assert at_once.reflections[0].is_solved
    assert [reflection.overruled for reflection in repaired.reflections] == [False, True]
