from misstep.algorithms.splice import met_by, spliced
from misstep.types.plan import render_plan
from scenes import OPEN, play, shop, shop_task

TASK = shop_task([("points", 40), ("add", "mug"), ("ship", "Rome")])


def test_a_milestone_takes_its_look_up_and_its_unlock_but_no_other_work():
    plan = OPEN + '3. find_user("Ana")\n4. points($3, 40)\n5. cancel($1)\n6. add($1, "mug")'
    ways = met_by([play(shop(), TASK, plan)])
    assert {name: [step.tool for step in steps] for name, steps in ways.items()} == {
        "points 40": ["find_user", "points"],
        "add mug": ["find_order", "unlock", "add"],
    }


def test_failed_attempts_make_one_plan_that_repeats_no_call():
    runner = shop()
    plans = (
        OPEN + '3. ship($1, "Rome")',
        '1. find_user("Ana")\n2. find_order("Ana")\n3. unlock($2)\n4. add($2, "mug")\n5. points($1, 40)',
    )
    ways = met_by([play(runner, TASK, plan) for plan in plans])
    plan = render_plan(spliced([ways[name] for name in ("ship Rome", "points 40", "add mug")]))
    assert plan == plans[0] + '\n4. find_user("Ana")\n5. points($4, 40)\n6. add($1, "mug")'
    assert play(runner, TASK, plan).success
