import pytest

from misstep import Task
from misstep.agents.spec import RolloutSpec
from misstep.config.schema import Hierarchy
from misstep.data.tasks import Splits
from misstep.eval.fitting import choose, familiarity_of
from misstep.types.cost import Cost
from misstep.types.episode import Episode, Stop
from misstep.types.familiarity import Familiarity
from misstep.types.routing import Routing
from talk import DELETE, SEARCH, TASK, Talker, runner_of

FORMS = ("Delete the last email from {}.", "Forward my latest note about {} to the team.")
NAMES = [first + last for first in ("Ad", "Bel", "Cor", "Dan", "El") for last in ("a", "o", "in", "ette")]
TAUGHT = [form.format(name) for form in FORMS for name in NAMES[:10]]
USUAL = [form.format(name) for form in FORMS for name in NAMES[10:]]
NEW = "Delete all of my meetings with the team."
FAMILIARITY = Familiarity.of(TAUGHT, USUAL, 0.05)


@pytest.mark.parametrize(("goal", "route"), [(FORMS[0].format("Zebedee"), "small"), (NEW, "large")])
def test_a_new_kind_of_goal_is_handed_over_however_sure_the_planner_is_and_a_new_name_is_not(goal, route):
    stored = Routing(threshold=0, familiarity=FAMILIARITY).model_dump_json()
    spec = RolloutSpec(TASK.model_copy(update={"goal": goal}), routing=Routing.model_validate_json(stored))
    policies = {role: Talker(SEARCH, DELETE, "Done.") for role in ("planner", "large_planner")}
    [episode] = runner_of(strategy="react").run([spec], policies)
    assert (episode.route, episode.success) == (route, True)


def test_what_is_stored_does_not_depend_on_rare_words_such_as_names():
    assert Familiarity.of(USUAL, TAUGHT, 0.05).model_dump() == FAMILIARITY.model_dump()


@pytest.mark.parametrize(
    ("dev", "share", "is_kept"),
    [(USUAL, 0.05, True), (USUAL, 0, False), (USUAL[:19], 0.05, False), (NAMES, 0.05, False)],
)
def test_no_goal_is_unfamiliar_unless_enough_dev_goals_are_like_training_ones(dev, share, is_kept):
    runner = runner_of(hierarchy={"unfamiliar": share})
    runner.splits = Splits([Task(goal=goal) for goal in TAUGHT], [Task(goal=goal) for goal in dev], [], 0)
    assert bool(familiarity_of(runner)) == is_kept


@pytest.mark.parametrize(("budget", "cost", "is_kept"), [(3, 2, True), (1.5, 1, False)])
def test_unfamiliar_goals_count_against_the_budget_and_stay_small_if_it_cannot_pay(budget, cost, is_kept):
    def played(money):
        goals = [*USUAL[:9], NEW]
        return [
            Episode(task=Task(goal=g), success=True, stop=Stop.FINISHED, cost=Cost(money=money))
            for g in goals
        ]

    ways = {"small": played(1), "escalated": played(12), "large": played(11)}
    fitted = choose(ways, Hierarchy(budget=budget), familiarity=FAMILIARITY)
    assert (fitted.cost, fitted.met, bool(fitted.routing.familiarity)) == (cost, True, is_kept)
