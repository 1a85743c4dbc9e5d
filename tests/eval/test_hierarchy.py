import json
import math
import random
from statistics import fmean

import pytest

from endpoint import endpoint
from misstep import Task
from misstep.agents.spec import RolloutSpec
from misstep.agents.strategies import STRATEGIES
from misstep.checks.tasks import check
from misstep.config.schema import Hierarchy
from misstep.core.errors import UserError
from misstep.eval import hierarchy
from misstep.eval.fitting import Fitted, choose
from misstep.eval.hierarchy_summary import money_remarks
from misstep.eval.summary import remarks
from misstep.rollouts.rescore import rescore
from misstep.types.cost import Cost
from misstep.types.episode import Attempt, Episode, Stop, Turn
from misstep.types.reflection import Reflection
from misstep.types.routing import Router, Routing
from scenes import FORGETFUL, RIGHT, SOLVED, Scripted, failed, shop, shop_task

REST = '4. ship($1, "Rome")'
SURE, UNSURE = Routing(threshold=0.5), Routing(threshold=0.95)
"""A scripted critic's confidence is 0.9."""


def run(runner=None, task=None, routing=SURE, **policies):
    return (runner or shop()).run([RolloutSpec(task or shop_task(), routing=routing)], policies)[0]


def test_a_confident_episode_never_reaches_the_large_model():
    large = Scripted(REST)
    episode = run(planner=Scripted(RIGHT), critic=Scripted(SOLVED), large_planner=large)
    assert (episode.success, large.prompts) == (True, [])


def test_the_large_model_gets_the_finished_steps_and_the_reflection_and_does_not_start_over():
    large = Scripted(REST)
    episode = run(planner=Scripted(FORGETFUL), critic=Scripted(failed("escalate")), large_planner=large)
    assert large.prompts[0].endswith('3. add($1, "mug") -> ok\nmissing_step: ship Rome')
    assert (episode.success, episode.stop, episode.cost.tool_calls) == (True, Stop.FINISHED, 4)
    assert rescore([episode], shop().config, replay=True) == [episode]


@pytest.mark.parametrize(
    ("plan", "reviews", "plans"), [(RIGHT, [SOLVED], 0), (FORGETFUL, [failed(), SOLVED], 1)]
)
def test_a_doubtful_success_gets_the_large_critics_opinion_first(plan, reviews, plans):
    large = {"large_planner": Scripted(REST), "large_critic": Scripted(*reviews)}
    episode = run(routing=UNSURE, planner=Scripted(plan), critic=Scripted(SOLVED), **large)
    assert (episode.success, len(large["large_planner"].prompts)) == (True, plans)


DOUBTING = Routing(plan_threshold=0.9)
"""Each scripted token has a probability of 0.9, so no whole plan reaches it."""


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_doubtful_first_plan_is_never_run_and_the_large_model_gets_the_goal_untouched(strategy):
    runner, large = shop(f"strategy={strategy}"), Scripted(RIGHT)
    small = {"planner": Scripted(FORGETFUL), "critic": Scripted(SOLVED)}
    episode = run(runner, routing=DOUBTING, large_planner=large, **small)
    assert (episode.success, episode.route, len(episode.steps)) == (True, "large", 4)
    assert large.prompts[0].endswith(shop_task().goal)
    assert [turn.role for turn in episode.asides + episode.turns] == ["planner", "large_planner"]
    [replayed] = rescore([episode], runner.config, replay=True)
    assert (replayed.steps, replayed.success) == (episode.steps, True)


def test_a_doubtful_first_plan_is_run_where_the_large_model_cannot_take_over():
    large, cheap = Scripted(RIGHT), shop_task().model_copy(update={"tags": ["low_value"]})
    small = {"planner": Scripted(RIGHT), "critic": Scripted(SOLVED)}
    episodes = [run(routing=DOUBTING, **small), run(None, cheap, DOUBTING, large_planner=large, **small)]
    assert ([(e.success, e.route) for e in episodes], large.prompts) == ([(True, "small")] * 2, [])


def test_only_the_first_plan_can_be_too_doubtful_to_run():
    first, large = Turn(role="planner", text=FORGETFUL), Scripted(REST)
    policies = {"planner": Scripted(REST), "critic": Scripted(failed(), SOLVED), "large_planner": large}
    [episode] = shop().run([RolloutSpec(shop_task(), script=[first], routing=DOUBTING)], policies)
    assert (episode.success, len(episode.attempts), large.prompts) == (True, 2, [])


@pytest.mark.parametrize(
    ("screen", "small_review", "readers"),
    [
        (True, SOLVED, ["critic"]),
        (True, failed(), ["critic", "large_critic"]),
        (True, failed("give_up"), ["critic", "large_critic"]),
        (False, SOLVED, ["large_critic"]),
    ],
)
def test_a_screen_sends_the_large_critic_only_what_the_small_one_doubts(screen, small_review, readers):
    large = {"large_planner": Scripted(RIGHT), "large_critic": Scripted(SOLVED)}
    routing = DOUBTING.model_copy(update={"screen": screen})
    episode = run(routing=routing, planner=Scripted(FORGETFUL), critic=Scripted(small_review), **large)
    assert [turn.role for turn in episode.turns] == ["large_planner", *readers]
    assert (episode.success, episode.stop, len(episode.reflections)) == (True, Stop.FINISHED, 1)
    [replayed] = rescore([episode], shop().config, replay=True)
    assert (replayed.turns, replayed.stop) == (episode.turns, episode.stop)


def test_a_screen_does_not_stand_in_for_the_second_opinion_on_the_small_critics_own_verdict():
    large = {"large_planner": Scripted(REST), "large_critic": Scripted(failed())}
    routing = UNSURE.model_copy(update={"screen": True})
    episode = run(routing=routing, planner=Scripted(FORGETFUL), critic=Scripted(SOLVED), **large)
    roles = [turn.role for turn in episode.turns]
    assert (roles, episode.success) == (
        ["planner", "critic", "large_critic", "large_planner", "critic"],
        True,
    )


def test_neither_a_task_of_low_value_nor_a_spent_budget_is_escalated():
    large, cheap = Scripted(REST), shop_task().model_copy(update={"tags": ["low_value"]})
    run(task=cheap, planner=Scripted("view(9)"), large_planner=large)
    run(shop("agent.max_tokens=1"), planner=Scripted(FORGETFUL), critic=Scripted(SOLVED), large_planner=large)
    assert large.prompts == []


def test_a_final_critic_reads_only_what_the_small_one_would_end_on_and_can_send_it_back():
    final, critic = Scripted(failed(), SOLVED), Scripted(failed(), SOLVED)
    episode = run(
        planner=Scripted("view(3)", FORGETFUL, '5. ship($2, "Rome")'), critic=critic, final_critic=final
    )
    assert (episode.success, len(critic.prompts), len(final.prompts)) == (True, 3, 2)
    assert [reflection.is_solved for reflection in episode.reflections] == [False, False, True]


@pytest.mark.parametrize(
    ("said", "roles"),
    [
        ("direct", ["planner"]),
        ("`large`", ["large_planner"]),
        ("Refunds", []),
        ("Let me think...", ["planner", "critic"]),
    ],
)
def test_a_router_sends_a_goal_down_the_route_that_it_names(tmp_path, said, roles):
    (tmp_path / "own.py").write_text('async def go(agent):\n    "Money back."\n    return "finished"')
    runner, router = shop(f"hierarchy.executors.refunds={tmp_path}/own.py:go"), Scripted(said)
    others = {"planner": Scripted(RIGHT), "critic": Scripted(SOLVED), "large_planner": Scripted(RIGHT)}
    assert [turn.role for turn in run(runner, router=router, **others).turns] == roles
    assert "refunds: Money back." in router.prompts[0]


def test_a_fitted_router_never_picks_a_route_that_is_not_there():
    router = Router(routes=["small", "direct", "large"], bias=[0, 1, 2], weights={})
    assert run(routing=Routing(router=router), planner=Scripted(RIGHT)).route == "direct"


def outcome(success, money, confidence=1.0, goal="g", large_calls=0):
    return Episode(
        task=Task(goal=goal),
        success=success,
        cost=Cost(money=money),
        turns=[Turn(role="large_planner", text="")] * large_calls,
        attempts=[Attempt(index=0, critic_turn=0)],
        reflections=[Reflection(verdict="solved", confidence=confidence)],
    )


def planned(success, chance):
    turn = Turn(role="planner", text="", logprobs=[math.log(chance) / 2] * 2, price=0.25)
    return outcome(success, 1).model_copy(update={"turns": [turn]})


CHANCES = (0.1, 0.3, 0.5, 0.8, 0.9)
PLAYED = {
    "small": [outcome(c > 0.7, 1, c) for c in CHANCES],
    "escalated": [outcome(True, 11)] * 5,
}


@pytest.mark.parametrize(
    ("aims", "threshold", "success", "cost", "met"),
    [
        ({}, 0.65, 1.0, 7, True),
        ({"target": 0.6}, 0.2, 0.6, 3, True),
        ({"budget": 5.5}, 0.4, 0.8, 5, True),
        ({"budget": 0.5}, 0.0, 0.4, 1, False),
    ],
)
def test_the_threshold_is_the_cheapest_for_a_target_and_the_best_for_a_budget(
    aims, threshold, success, cost, met
):
    fitted = choose(PLAYED, Hierarchy(**aims))
    assert (fitted.routing.threshold, fitted.success, fitted.cost) == pytest.approx(
        (threshold, success, cost)
    )
    assert fitted.met is met


def test_goals_are_handed_over_before_any_call_where_it_is_too_late_afterwards():
    small = [planned(chance > 0.4, chance) for chance in CHANCES]
    played = {"small": small, "escalated": [outcome(e.success, 11) for e in small]}
    fitted = choose(played | {"large": [outcome(True, 11)] * 5}, Hierarchy())
    assert (fitted.routing.plan_threshold, fitted.success, fitted.cost) == pytest.approx((0.4, 1, 5))
    assert (fitted.routing.threshold, fitted.routing.router) == (0, None)


@pytest.mark.parametrize(("failures", "threshold", "cost"), [(2, 0.65, 7), (0, 0, 1)])
def test_a_budget_that_is_left_is_spent_only_if_the_large_model_is_better(failures, threshold, cost):
    small = [planned(place >= failures, chance) for place, chance in enumerate(CHANCES)]
    played = {"small": small, "escalated": small, "large": [outcome(True, 11)] * 5}
    fitted = choose(played, Hierarchy(budget=7.5, screen=True))
    assert (fitted.routing.plan_threshold, fitted.success, fitted.cost) == pytest.approx((threshold, 1, cost))
    assert fitted.routing.screen


def test_the_results_say_what_each_model_did_on_dev_tasks_so_that_an_aim_can_be_chosen():
    played = PLAYED | {"large": [outcome(chance > 0.2, 10) for chance in CHANCES]}
    found = hierarchy.summarise({"hierarchy": played["small"]}, choose(played, Hierarchy(target=0.6)))
    assert remarks({"step": 1, "hierarchy": found})[1] == (
        "On dev tasks, small: 40.0% solved, at 1 a task; large: 80.0% solved, at 10 a task; "
        "as fitted: 60.0% solved, at 3 a task."
    )


def test_the_router_learns_from_outcomes_which_goals_need_the_large_model():
    goals = [f"{verb} order {number}" for verb in ("refund", "view") for number in range(20)]
    small = [outcome("view" in goal, 2, goal=goal) for goal in goals]
    played = {"small": small, "escalated": [outcome(True, 12)] * 40, "large": [outcome(True, 10)] * 40}
    fitted = choose(played | {"direct": [outcome(e.success, 1) for e in small]}, Hierarchy())
    routes = [fitted.routing.router.choose(goal, [*played, "direct"]) for goal in ("refund it", "view it")]
    assert (routes, fitted.success, fitted.cost) == (["large", "direct"], 1.0, 5.5)


def test_a_router_that_could_only_learn_its_dev_tasks_by_heart_gets_no_credit_for_it():
    goals = [f"task {chr(97 + n // 2) * 3}" for n in range(40)]
    small = [outcome(n % 2 == 0, 1, goal=goal) for n, goal in enumerate(goals)]
    played = {"small": small, "escalated": small, "direct": [outcome(not e.success, 1) for e in small]}
    assert choose(played, Hierarchy()).routing.router is None


def test_the_gap_recovered_is_set_against_random_escalation():
    played = {
        "small_alone": [outcome(n < 5, 0) for n in range(10)],
        "large_alone": [outcome(True, 0, large_calls=2)] * 10,
        "hierarchy": [outcome(n < 9, 0, large_calls=int(n >= 5)) for n in range(10)],
    }
    found = hierarchy.summarise(played, Fitted(SURE))
    figures = [found[key] for key in ("gap", "recovered", "large_calls", "random_calls")]
    assert figures == pytest.approx([0.5, 0.8, 0.5, 1.6])


def swept(small, large):
    alone = [outcome(success, 10, large_calls=2) for success in large]
    played = {"small_alone": small, "large_alone": alone, "hierarchy": alone}
    return hierarchy.summarise(played, Fitted(SURE))["sweep"]


def test_a_sweep_hands_over_the_least_likely_plans_first_and_counts_only_a_lead_that_lasts():
    small = [planned(*own) for own in zip([1, 0, 1, 0, 0], reversed(CHANCES), strict=True)]
    sweep = swept(small, [1, 1, 0, 1, 1])
    assert [point["success"] for point in sweep["curve"]] == [0.4, 0.6, 0.8, 0.6, 0.8, 0.8]
    assert (sweep["large_calls"], sweep["random_calls"]) == pytest.approx((8 / 5, 1.6))
    assert sweep["curve"][1]["cost_per_task"] == (4 + 10.25) / 5


def test_with_a_screen_the_sweep_and_random_escalation_both_use_screened_episodes():
    alone = [outcome(True, 10, large_calls=3)] * 5
    played = {"small_alone": [planned(c > 0.4, c) for c in CHANCES], "large_alone": alone, "hierarchy": alone}
    found = hierarchy.summarise(
        played | {"large_screened": [outcome(True, 5, large_calls=1)] * 5}, Fitted(SURE)
    )
    assert (found["sweep"]["large_calls"], found["sweep"]["random_calls"]) == pytest.approx((2 / 5, 0.8))
    assert found["random_calls"] == pytest.approx(1)


def test_plans_that_are_all_equally_likely_give_no_sweep():
    assert swept([planned(success, 1) for success in (0, 1, 0)], [1, 1, 1]) is None


def remotely(runner, tasks=1):
    return runner.run([RolloutSpec(shop_task(), str(number)) for number in range(tasks)], runner.remote)


def test_a_remote_role_is_briefed_priced_and_kept_to_its_concurrency():
    with endpoint(lambda body: RIGHT, delay=0.05) as server:
        own = server.role("planner", input_price=2, output_price=30, concurrency=2)
        episodes = remotely(shop("strategy=plan_solve", *own), tasks=6)
    assert all(episode.success for episode in episodes)
    assert (episodes[0].cost.money, episodes[0].cost.remote_calls) == (pytest.approx(500e-6), 1)
    assert server.most <= 2
    assert "Write nothing but calls" in server.requests[0]["messages"][0]["content"]


def test_a_trained_remote_role_gets_the_very_prompt_that_it_was_trained_on():
    with endpoint(lambda body: RIGHT) as server:
        [episode] = remotely(shop("strategy=plan_solve", *server.role("planner", trained=True)))
    assert (server.requests[0]["messages"], server.requests[0]["temperature"]) == (episode.turns[0].prompt, 0)


def test_a_refused_call_is_made_again_no_sooner_than_retry_after_says():
    replies = iter([(429, {"Retry-After": "1"}), RIGHT])
    with endpoint(lambda body: next(replies)) as server:
        [episode] = remotely(shop("strategy=plan_solve", *server.role("planner")))
    assert episode.success
    assert server.requests[1]["at"] - server.requests[0]["at"] >= 1


def test_a_failed_call_costs_only_its_own_episode_and_never_shows_the_key(monkeypatch):
    monkeypatch.setenv("BIG_KEY", "sk-secret")
    replies = iter([(401, {}), RIGHT])
    with endpoint(lambda body: next(replies)) as server:
        episodes = remotely(shop("strategy=plan_solve", *server.role("planner", api_key_env="BIG_KEY")), 2)
    assert sorted(bool(episode.excluded) for episode in episodes) == [False, True]
    assert server.requests[0]["key"] == "Bearer sk-secret"
    assert "sk-secret" not in json.dumps([episode.model_dump(mode="json") for episode in episodes])


@pytest.mark.parametrize(("rate", "warned"), [(0, True), (1e-4, False)])
@pytest.mark.slow
def test_rl_with_no_role_left_to_train_is_warned_of(rate, warned):
    with endpoint(str) as server:
        found = check(shop(*server.role("planner"), f"train.critic_learning_rate={rate}"))
    assert any("RL will train nothing" in warning for warning in found.warnings) is warned


def test_an_endpoint_that_hangs_is_found_by_the_check():
    with (
        endpoint(str, delay=1) as server,
        pytest.raises(UserError, match=r"`roles.critic`: big did not answer"),
    ):
        check(shop(*server.role("critic", timeout=0.05, retries=0)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["roles.critc.model=m"], "`roles.critc` is not a role. Did you mean `critic`"),
        (["hierarchy.target=0.8", "hierarchy.budget=1"], "not both"),
        (["hierarchy.screen=true"], "needs `roles.large_planner`"),
        (["hierarchy.budget=1"], "nothing has a price"),
        (["hierarchy.executors.small=react"], "built-in route"),
        (["hierarchy.executors.mine=reakt"], "`hierarchy.executors.mine` is `reakt`.*`react`"),
    ],
)
def test_a_hierarchy_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        check(shop(*overrides))


def changing(successes, confidences, large):
    """The small model's first change is the only thing that tells its tasks apart."""
    small = [
        outcome(s, 1).model_copy(update={"change_confidence": c})
        for s, c in zip(successes, confidences, strict=True)
    ]
    handed = [outcome(success, 11) for success in large]
    return {"small": small, "escalated": small, "handed_over": handed, "large": handed}


def test_the_hand_over_before_a_change_is_fitted_and_measured_on_tasks_that_it_did_not_see():
    confidences = [number / 60 for number in range(60)]
    fitted = choose(
        changing([c >= 0.3 for c in confidences], confidences, [c < 0.6 for c in confidences]), Hierarchy()
    )
    assert fitted.routing.change_threshold == pytest.approx(0.3, abs=0.06)
    assert 0.9 < fitted.held_out["success"] <= fitted.success


def test_a_lead_that_is_only_luck_does_not_show_on_held_out_tasks():
    gains = []
    for rng in map(random.Random, range(20)):
        small, large = ([rng.random() < 0.5 for _ in range(40)] for _ in range(2))
        fitted = choose(changing(small, [rng.random() for _ in range(40)], large), Hierarchy())
        gains.append((fitted.success, fitted.held_out["success"]))
    as_fitted, held_out = map(fmean, zip(*gains, strict=True))
    assert held_out == pytest.approx(0.5, abs=0.05) and as_fitted > held_out + 0.02


def test_the_saving_is_for_a_million_tasks_and_the_hand_over_is_set_against_chance():
    played = {
        "small_alone": [outcome(n < 6, 0.001) for n in range(10)],
        "large_alone": [outcome(n >= 5, 0.02, large_calls=2) for n in range(10)],
        "hierarchy": [outcome(n < 8, 0.02 if n >= 6 else 0.001, large_calls=2 * (n >= 6)) for n in range(10)],
    }
    results = {"hierarchy": hierarchy.summarise(played, Fitted(SURE))}
    assert (
        money_remarks(results)[0]
        == "Together they save 11,400 for a million tasks (57%), at +30.0 points of success."
    )
    assert results["hierarchy"]["random_success"] == pytest.approx(0.56)
