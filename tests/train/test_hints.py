from misstep.train.hints import find_solutions
from scenes import FORGETFUL, OPEN, RIGHT, Scripted, play, shop, shop_task


def solutions(attempts, planner, task=None):
    suite = shop()
    group = [play(suite, task or shop_task(), plan) for plan in attempts]
    assert not any(episode.success for episode in group)
    return find_solutions([group], 2, 1.0, lambda jobs: suite.run(jobs, {"planner": planner}))


def test_the_best_start_is_continued_with_a_hint_and_taught_clean_without_one():
    planner = Scripted("4. cancel($1)", '4. view($1)\n5. ship($1, "Rome")\n6. cancel($1)')
    [found] = solutions(["fly()", FORGETFUL + '\n4. ship($1, "Oslo")'], planner)
    assert planner.prompts[0].endswith('3. add($1, "mug") -> ok\nmissing_step: ship Rome')
    assert [turn.text for turn in found.turns] == [RIGHT]
    assert found.turns[0].prompt[1]["content"] == found.task.goal


def test_nothing_is_taught_when_the_hint_does_not_lead_to_success():
    assert solutions([OPEN], Scripted('3. add($1, "mug")')) == []


def test_a_plan_that_went_on_too_long_is_cut_short_without_asking():
    [found] = solutions([RIGHT + "\n5. cancel($1)"], Scripted())
    assert found.turns[0].text == RIGHT


def test_declining_is_taught_only_where_the_checker_accepts_it_outright():
    [found] = solutions(["fly()"], Scripted(), shop_task([("unsupported", None)]))
    assert found.steps[0].tool == "cannot"
    assert solutions([RIGHT], Scripted("2. unlock($1)"), shop_task(shipped=True)) == []
