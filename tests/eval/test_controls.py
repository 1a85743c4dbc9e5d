from misstep.agents.spec import RolloutSpec
from misstep.eval import repairs
from misstep.eval.controls import applicable_controls, shuffled_advice
from scenes import FORGETFUL, RIGHT, SOLVED, Scripted, failed, play, shop, shop_task, turn

LOCKED = '1. find_order("Ana")\n2. add($1, "mug")'


def run(strategy, planner):
    [episode] = shop().run([RolloutSpec(shop_task(), strategy=strategy)], {"planner": planner})
    return episode


def test_a_blind_retry_sees_no_feedback_and_never_runs_a_plan_twice():
    planner = Scripted(LOCKED, LOCKED.replace("1. ", "1) "), RIGHT)
    episode = run("blind_retry", planner)
    assert [t.text for t in episode.turns] == [LOCKED, RIGHT]
    assert (episode.success, episode.cost.model_calls, len(set(planner.prompts))) == (True, 3, 1)
    assert run("blind_retry", Scripted(LOCKED)).stop == "looping"
    assert len(run("blind_retry", Scripted(FORGETFUL, RIGHT)).attempts) == 1  # No error, so no retry.


def test_a_first_attempt_gets_no_second():
    assert len(run("first_attempt", Scripted(LOCKED, RIGHT)).attempts) == 1


def test_shuffled_advice_has_true_verdicts_and_another_tasks_advice():
    runner, task, other = shop(), shop_task(), shop_task(city="Oslo")
    trained = [
        play(runner, task, FORGETFUL, failed(advice="its own")),
        play(runner, other, FORGETFUL, failed(advice="borrowed")),
    ]
    planner = Scripted(FORGETFUL, '4. ship($1, "Rome")')
    [episode] = shuffled_advice(
        [RolloutSpec(task)], trained, lambda jobs: runner.run(jobs, {"planner": planner})
    )
    assert [(r.is_solved, r.advice) for r in episode.reflections] == [(False, "borrowed"), (True, "")]
    assert planner.prompts[1].endswith("borrowed")
    assert (episode.success, episode.stop) == (True, "finished")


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
