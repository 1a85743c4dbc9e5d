"""What the dev tasks decide about the critic."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from misstep.bundle import Manifest, thresholds_of
from misstep.run_folder import RunFolder
from misstep.train.checkpoints import State
from misstep.train.dev_tasks import measure_base, measure_checkpoint, with_last_critic
from scenes import FORGETFUL, RIGHT, SOLVED, Scripted, failed, shop, shop_task, turn

TOWEL, REPAIR = RIGHT.replace("mug", "towel"), '4. add($1, "mug")\n5. ship($1, "Rome")'


class Saying(Scripted):
    def __init__(self, say):
        super().__init__()
        self.say = say

    async def complete(self, requests):
        return [turn(r.role, self.say(r.prompt[-1]["content"]), r.prompt) for r in requests]


def decided(review, first_plan, doubted):
    def critic(seen):
        if call := seen.partition("next call: ")[2]:
            return "hold" if doubted in call else "run"
        return SOLVED if ". ship" in seen else failed()

    planner = Saying(lambda seen: REPAIR if " -> " in seen else first_plan)
    return measured(review, [shop_task()], planner, Saying(critic))


def context_of(review, tasks, policies):
    runner = shop(f"agent.review={review}", "eval.max_dev_tasks=12")
    runner.splits.dev[:] = tasks
    return SimpleNamespace(
        runner=runner,
        config=runner.config,
        run=lambda specs, title: runner.run(specs, policies),
        keeping_keys=nullcontext,
        progress=SimpleNamespace(say=str),
    )


def measured(review, tasks, planner, critic):
    context, state = context_of(review, tasks, {"planner": planner, "critic": critic}), State()
    measure_checkpoint(context, SimpleNamespace(log=lambda *_: None), state)
    return state


@pytest.mark.parametrize(
    ("first_plan", "doubted", "is_chosen"),
    [(TOWEL, "towel", True), (RIGHT, "mug", False), (RIGHT, "towel", False)],
)
def test_reviewing_before_a_change_is_chosen_only_where_it_does_better(first_plan, doubted, is_chosen):
    state = decided("auto", first_plan, doubted)
    assert (bool(state.reviews_before), state.dev_success) == (is_chosen, {0: 1})


def test_a_critic_that_adds_nothing_is_dropped_unless_it_was_asked_to_review_changes():
    assert decided("auto", RIGHT, "towel").without_critic == [0]
    assert decided("before", RIGHT, "towel").without_critic == []


def leniently(failures):
    """Measure a planner that is less sure where it makes a needless change, and a critic that passes all."""
    idle = shop_task(requests=[("ship", "Leeds")]).model_copy(update={"goal": "Nothing, thanks."})
    tasks = [shop_task()] * 6 + [idle] * failures
    planner = Saying(lambda seen: RIGHT + "\n5. view($1)" * ("Nothing" in seen) * 4)
    critic = Saying(lambda seen: "run" if "next call: " in seen else SOLVED)
    return measured(
        "auto", [t.model_copy(update={"id": f"{i}"}) for i, t in enumerate(tasks)], planner, critic
    )


def test_dev_tasks_fit_weights_that_hold_what_a_lenient_critic_would_let_run():
    state = leniently(failures=6)
    assert (state.reviews_before, state.dev_success) == ([0], {0: 1})
    assert state.calibrations[0].weights.keys() == {"verdict", "erred", "change"}


@pytest.mark.parametrize(("right", "wrong", "is_lowered"), [(4, 6, True), (0, 6, False)])
def test_the_threshold_falls_where_holding_loses_tasks_and_wins_none(right, wrong, is_lowered):
    """The planner is as unsure of some right plans as of the wrong ones, and repairs neither."""
    doubted = shop_task().model_copy(update={"goal": "Perhaps."})
    other = shop_task(requests=[("add", "towel"), ("ship", "Leeds")]).model_copy(update={"goal": "Perhaps."})
    tasks = [shop_task()] * (12 - right - wrong) + [doubted] * right + [other] * wrong
    planner = Saying(lambda seen: RIGHT + "\n5. view($1)" * ("Perhaps" in seen) * 4)
    critic = Saying(lambda seen: "run" if "next call: " in seen else SOLVED)
    tasks = [task.model_copy(update={"id": f"{i}"}) for i, task in enumerate(tasks)]
    state = measured("before", tasks, planner, critic)
    assert (state.calibrations[0].hold_below < 0.5) is is_lowered
    assert state.dev_success == {0: 0.5}


def test_a_manifest_gives_back_the_fitted_threshold():
    fitted = leniently(failures=6).calibrations[0]._replace(hold_below=0.3)
    manifest = Manifest.model_construct(thresholds=thresholds_of(fitted), weights=fitted.weights)
    assert manifest.calibration == fitted


def test_few_failures_fit_no_weights():
    assert not leniently(failures=4).calibrations[0].weights


@pytest.mark.parametrize(("last_word", "critic_step"), [(failed(), 8), (SOLVED, None)])
def test_the_last_critic_joins_the_best_planner_unless_it_does_worse(last_word, critic_step, tmp_path):
    planner = Saying(lambda seen: '4. ship($1, "Rome")' if " -> " in seen else FORGETFUL)
    critic = Saying(lambda seen: SOLVED if ". ship" in seen else last_word)
    context, run = (
        context_of("after", [shop_task()], {"planner": planner, "critic": critic}),
        RunFolder(tmp_path),
    )
    loaded = []
    context.load, context.recall, context.rl_rates = loaded.append, str, {"critic": 1e-4}
    context.model = SimpleNamespace(load_adapter=lambda name, folder: loaded.append(folder))
    chosen = with_last_critic(context, run, State(step=8, dev_success={0: 1.0, 8: 0.0}))
    assert loaded == [run.checkpoint(8), run.checkpoint(0) / "planner"]
    assert (chosen.best_step, chosen.critic_step) == (0, critic_step)


@pytest.mark.parametrize(
    ("plan", "warm", "played", "is_best"),
    [(TOWEL, 0.6, 16, False), (TOWEL, 0.1, 20, False), (RIGHT, 0.9, 20, True)],
)
def test_the_base_model_plays_every_dev_task_unless_it_is_far_behind(plan, warm, played, is_best):
    context = context_of("after", [shop_task().model_copy(update={"id": str(n)}) for n in range(20)], {})
    context.config.eval.max_dev_tasks, state, seen = 20, State(dev_success={0: warm}), []

    def run_untrained(specs, title):
        seen.extend(spec.key for spec in specs)
        return context.runner.run(specs, {"planner": Scripted(plan), "critic": Scripted(SOLVED)})

    context.run_untrained = run_untrained
    measure_base(context, state)
    assert (len(seen), len(set(seen)), state.base_is_best) == (played, played, is_best)
