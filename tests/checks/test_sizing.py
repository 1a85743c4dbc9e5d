from misstep.checks.sizing import epochs_for, reviews_for, size
from misstep.config.schema import Config
from misstep.data.tasks import Splits
from misstep.types.task import Task


def sized(count, steps=2, **settings):
    config = Config(model="", env="", tasks="", **settings)
    size(config, Splits([Task(goal="g", solution=["f()"] * steps)] * count, [], [], count))
    return config


def test_more_tasks_get_more_steps_and_fewer_passes():
    assert [sized(count).train.max_steps for count in (10, 280, 5000)] == [8, 20, 358]
    assert [epochs_for(count) for count in (5, 200, 5000)] == [8, 2, 1]


def test_plans_get_room_for_the_longest_solution_but_what_the_user_set_stands():
    assert sized(1, steps=20).agent.max_plan_steps == 20
    own = sized(280, steps=20, agent={"max_plan_steps": 5}, train={"max_steps": 3})
    assert (own.agent.max_plan_steps, own.train.max_steps) == (5, 3)


def test_dev_and_test_solutions_size_nothing():
    config, long = Config(model="", env="", tasks=""), [Task(goal="g", solution=["f()"] * 20)]
    size(config, Splits([Task(goal="g", solution=["f()"])], long, long, 1))
    assert (config.agent.max_plan_steps, config.agent.max_plan_tokens) == (12, 256)


def test_only_a_long_run_whose_length_nobody_set_may_end_early():
    assert [sized(count).train.patience for count in (280, 5000)] == [None, 3]
    assert sized(5000).train.eval_steps == 16
    assert sized(5000, train={"max_steps": 300}).train.patience is None
    assert sized(5000, train={"patience": None}).train.patience is None


def test_the_critic_gets_more_reviews_from_more_solutions():
    assert [reviews_for(sized(1), solutions) for solutions in (0, 24, 900)] == [200, 200, 1800]
    assert reviews_for(sized(1, warm_start={"critic_examples": 0}), 900) == 0


def test_the_critic_has_a_checklist_only_where_goals_spell_out_the_calls():
    def has_checklist(goal, **agent):
        config = Config(model="", env="", tasks="", agent=agent)
        size(config, Splits([Task(goal=goal, solution=['book("Ana", day="2024-05-03")'])], [], [], 1))
        return config.agent.checklist_first

    assert has_checklist("Book ana for 2024-05-03.") and not has_checklist("Book Ana for Friday.")
    assert has_checklist("Book Ana for Friday.", checklist_first=True)
