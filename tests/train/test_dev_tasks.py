"""What the dev tasks decide about the critic."""

from types import SimpleNamespace

import pytest

from misstep.train.checkpoints import State
from misstep.train.dev_tasks import measure_checkpoint
from scenes import RIGHT, SOLVED, Scripted, failed, shop, shop_task, turn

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

    runner, state = shop(f"agent.review={review}", "eval.max_dev_tasks=1"), State()
    runner.splits.dev[:] = [shop_task()]
    policies = {
        "planner": Saying(lambda seen: REPAIR if " -> " in seen else first_plan),
        "critic": Saying(critic),
    }
    context = SimpleNamespace(
        runner=runner,
        config=runner.config,
        run=lambda specs, title: runner.run(specs, policies),
        progress=SimpleNamespace(say=str),
    )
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
