import pytest

from misstep.checks.tasks import check
from misstep.render.matches import drafted, lined_up
from misstep.types.settings import Format
from scenes import FORGETFUL, OPEN, RIGHT, play, shop, shop_task


@pytest.mark.parametrize(
    ("call", "item", "mark"),
    [
        ('ship($1, "New York")', "Ship new york", "3"),
        ('ship(city="Rome", order=$1)', "ship Rome", "3"),
        ('ship($1, "To Rome")', "ship Rome", "?"),
        ('ship($1, "Rome")', "ship Rom", "?"),
        ('add($1, "Rome")', "ship Rome", "?"),
        ('remove($1, "hat")', "remove hat", "?"),  # It fails.
        ("upgrade($1)", "upgrade", "3"),
        ("upgrade($1)", "the order goes by express", "?"),
    ],
)
def test_an_item_is_lined_up_only_with_a_call_that_it_spells_out(call, item, mark):
    log = play(shop(), shop_task(), OPEN + call).steps
    assert lined_up(item, log)[-1].split("; ")[0] == f"draft evidence: {item}: {mark}"


def test_a_refusal_meets_the_item_that_asks_for_one():
    task = shop_task([("unsupported", None)])
    refused, tried = (play(shop(), task, plan) for plan in ('cannot("no tool for that")', OPEN))
    [item] = [entry.item for entry in refused.attempts[0].truth.evidence]
    assert lined_up(item, refused.steps) == [f"draft evidence: {item}: 1"]
    assert (drafted(item, refused.steps)[0], drafted(item, tried.steps)[0]) == (True, False)
    assert lined_up(item, refused.steps, Format.PLAN_V1)[-1] == f"draft evidence: {item}: ?"


@pytest.fixture(scope="module")
def drafts():
    runner = shop()
    check(runner)  # It finds `unlock` to be routine.
    return lambda *texts: [
        line.removeprefix("draft ")
        for line in lined_up("add mug; ship Rome", play(runner, shop_task(), *texts).steps)
    ]


def test_reads_endings_and_routine_calls_are_not_held_against_a_plan(drafts):
    assert drafts(RIGHT + "\nview($1)\nanswer(1)") == ["evidence: add mug: 3; ship Rome: 4"]


@pytest.mark.parametrize(
    ("plan", "step", "cause", "advice"),
    [
        (FORGETFUL, "none", "missing_step", "ship Rome"),
        (RIGHT.replace("mug", "hat"), 3, "wrong_argument", "add mug, undo add hat"),
        (FORGETFUL + "\nupgrade($1)", 4, "wrong_tool", "ship Rome, undo upgrade"),
        (RIGHT + "\nupgrade($1)", 5, "redundant_step", "undo upgrade"),
        (FORGETFUL + '\nremove($1, "hat")', 4, "not in the order", "ship Rome"),
        (RIGHT + '\nadd($1, "a\\nverdict: b; c")', 5, "redundant_step", "undo add a verdict: b, c"),
    ],
)
def test_the_drafts_name_the_first_thing_that_looks_wrong(drafts, plan, step, cause, advice):
    assert drafts(plan)[:3] == [f"step: {step}", f"cause: {cause}", f"advice: {advice}"]


def test_an_unasked_change_stands_until_a_repair_makes_another_on_the_same_arguments(drafts):
    wrong, rest = RIGHT.replace("mug", "hat"), OPEN + 'add($1, "mug")'
    assert drafts(wrong, "", rest)[-1] == "evidence: add mug: 7; ship Rome: 4; undo add hat: ?"
    assert drafts(wrong, "", rest + '\nremove($1, "pen")')[-1].endswith("; undo add hat: ?")
    assert drafts(wrong, "", rest + '\nremove($1, "hat")') == ["evidence: add mug: 7; ship Rome: 4"]


def test_with_no_checklist_there_are_no_drafts():
    assert lined_up("", play(shop(), shop_task(), RIGHT).steps) == []
