import pytest

from misstep.core.matches import lined_up
from misstep.evaluate.checks import check
from scenes import OPEN, RIGHT, play, shop, shop_task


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
    assert lined_up(item, log)[-1] == f"draft evidence: {item}: {mark}"


def test_changes_that_nothing_asked_for_are_listed_on_one_line_and_reads_are_not():
    log = play(shop(), shop_task(), OPEN + 'view($1)\nadd($1, "a\\nneeds: b; c")').steps
    assert lined_up("ship Rome", log)[0] == "also did: unlock: 2; add a needs: b, c: 4"
    assert lined_up("", log) == []


def test_a_tool_that_solutions_call_and_no_milestone_names_is_not_held_against_a_plan():
    suite = shop()
    tools = check(suite).tools
    assert [name for name, tool in tools.items() if tool.routine and not tool.read_only] == ["unlock"]

    def drafts(*texts):
        return lined_up("add mug; ship Rome", play(suite, shop_task(), *texts).steps)[:2]

    wrong = RIGHT.replace("mug", "hat")
    assert drafts(RIGHT) == ["also did: nothing", "draft advice: none"]
    assert drafts(wrong) == ["also did: add hat: 3", "draft advice: add mug, undo add hat"]
    assert drafts(wrong, "", OPEN + 'add($1, "mug")\nremove($1, "hat")')[1] == "draft advice: none"
