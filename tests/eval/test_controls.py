import re
from dataclasses import replace

import pytest

from misstep.agents.spec import RolloutSpec
from misstep.algorithms.examples import Examples
from misstep.config.reader import read_config
from misstep.eval import repairs
from misstep.eval.controls import applicable_controls, shuffled_advice
from misstep.rollouts.metrics import measure
from misstep.rollouts.runner import RolloutRunner
from misstep.types.plan import render_plan, solution_plan
from misstep.types.protocols import Boundless
from misstep.types.reflection import reflection_pattern
from scenes import FORGETFUL, RIGHT, ROOT, SOLVED, Scripted, failed, play, shop, shop_task, turn

LOCKED = '1. find_order("Ana")\n2. add($1, "mug")'


def run(strategy, planner):
    [episode] = shop().run([RolloutSpec(shop_task(), strategy=strategy)], {"planner": planner})
    return episode


def test_a_blind_retry_sees_no_feedback_and_prefers_a_plan_that_it_has_not_tried():
    planner = Scripted(LOCKED, LOCKED.replace("1. ", "1) "), RIGHT)
    episode = run("blind_retry", planner)
    assert [t.text for t in episode.turns] == [LOCKED, RIGHT]
    assert (episode.success, episode.cost.model_calls, len(set(planner.prompts))) == (True, 3, 1)
    assert [step.tool for step in run("blind_retry", Scripted(LOCKED)).steps][1:] == ["add"] * 3
    assert len(run("blind_retry", Scripted(FORGETFUL, RIGHT)).attempts) == 1  # No error, so no retry.


class Perfect(Boundless):
    def __init__(self, tasks):
        self.plans = {task.goal: render_plan(solution_plan(task)) for task in tasks}

    async def complete(self, requests):
        return [turn(r.role, self.plans[r.prompt[-1]["content"]], r.prompt) for r in requests]


@pytest.mark.slow
def test_a_perfect_planner_with_a_blind_retry_gets_past_passing_faults():
    runner = RolloutRunner(read_config(ROOT / "configs/reflection.yaml", ["format=plan"]))
    specs = [replace(s, strategy="blind_retry") for s in runner.test_specs() if s.task.solution]
    episodes = runner.run(specs, {"planner": Perfect(spec.task for spec in specs)})
    assert measure(episodes)["success"] >= 0.93 > measure(episodes)["first_attempt"]


def test_a_first_attempt_gets_no_second():
    assert len(run("first_attempt", Scripted(LOCKED, RIGHT)).attempts) == 1


def test_shuffled_advice_keeps_all_of_the_critics_review_but_its_advice():
    runner, tasks = (
        shop(),
        [shop_task().model_copy(update={"goal": goal}) for goal in ("One.", "Two.", "Three.")],
    )
    trained = [
        play(runner, tasks[0], FORGETFUL, failed(advice="its own")),
        play(runner, tasks[1], FORGETFUL, failed(advice="borrowed", cause="wrong_tool")),
        play(runner, tasks[2], FORGETFUL, failed("give_up", "stop")),
    ]
    planner, critic = (
        Scripted(FORGETFUL, FORGETFUL, '4. ship($1, "Rome")'),
        Scripted(*[failed(advice="new")] * 2, SOLVED),
    )
    episodes = shuffled_advice(
        [*map(RolloutSpec, tasks)],
        trained,
        lambda specs, wrap: runner.run(specs, {"planner": planner, "critic": wrap(critic)}),
    )
    assert [(r.cause, r.next, r.advice) for r in episodes[0].reflections] == [
        ("missing_step", "replan", "borrowed"),
        (None, "finish", ""),
    ]
    assert (episodes[1].reflections[0].advice, episodes[2]) == ("its own", trained[2])


def test_a_planner_with_no_critic_is_taught_to_decline_after_a_refusal():
    task = shop_task(shipped=True)
    for strategy, taught in (("plan_solve", 1), ("reflect", 0)):
        examples = Examples(shop(f"strategy={strategy}"))
        assert [e.text[:7] for e in examples.repair(task, examples.mistaken(task, RIGHT))] == [
            "cannot("
        ] * taught


def test_an_untrained_critic_may_write_any_language_and_as_many_items_as_there_are_steps():
    evidence = "; ".join(f"r\u00e9server l'h\u00f4tel {n}: {n}" for n in range(1, 8))
    assert re.fullmatch(reflection_pattern(7), f"evidence: {evidence}\nverdict: solved\nnext: finish")


def test_a_review_that_cannot_be_read_leads_to_no_further_change():
    policies = {"planner": Scripted(RIGHT, '5. remove($1, "mug")'), "critic": Scripted("Looks wrong?")}
    [episode] = shop().run([RolloutSpec(shop_task())], policies)
    assert (len(episode.attempts), episode.stop, episode.success) == (1, "escalated", True)


def test_controls_that_could_not_differ_are_not_run():
    everything = "eval.controls=[blind_retry, shuffled_advice, supervised_only]"
    alone = shop(everything, "strategy=plan_solve")
    assert applicable_controls(alone.config, alone.loop.strategy) == ["blind_retry", "supervised_only"]
    once = shop(everything, "agent.max_attempts=1")
    assert applicable_controls(once.config, once.loop.strategy) == ["supervised_only"]


def test_broken_plans_really_fail_and_the_true_reflection_names_the_broken_step():
    runner = shop("eval.broken_plans=60", "eval.repair_samples=0")
    broken = repairs.broken_plans(runner, runner.splits.dev)
    truths = {f"broken/{entry.episode.task.id}": str(entry.episode.attempts[0].truth) for entry in broken}

    def truthful(jobs):
        return runner.run(
            [
                RolloutSpec(j.task, script=[*j.script, turn("critic", truths[j.key])], max_turns=2)
                for j in jobs
            ],
            {},
        )

    found = repairs.summarise(repairs.try_repairs(runner, broken, truthful))
    assert not any(entry.episode.success for entry in broken)
    assert found["by_kind"].keys() == {
        "wrong_tool",
        "wrong_argument",
        "missing_step",
        "wrong_order",
        "redundant_step",
    }
    assert found["step_named"] > 0.9
    agreeable = repairs.try_repairs(
        runner, broken[:5], lambda jobs: runner.run(jobs, {"critic": Scripted(SOLVED)})
    )
    assert repairs.summarise(agreeable)["step_named"] == 0


def test_repair_at_k_is_the_chance_that_k_samples_hold_a_success():
    tried = [
        repairs.Tried("k", True, [True, False, False, False, False]),
        repairs.Tried("k", True, [False] * 5),
    ]
    found = repairs.summarise(tried)["repair_at"]
    assert {k: round(value, 6) for k, value in found.items()} == {"1": 0.1, "3": 0.3, "5": 0.5}
