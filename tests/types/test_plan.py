import pytest
from hypothesis import given
from hypothesis import strategies as st

from misstep.types.plan import Call, Reference, parse_plan, render_plan


def test_references_make_the_plan_a_graph():
    plan = parse_plan('1. a(x="$1 off")\n2. b(u=$1.id)\n3. c([$1["a b"], $2.items[0].sku], from=true)')
    assert [call.uses for call in plan] == [[], [1], [1, 2]]
    assert plan[0].kwargs == {"x": "$1 off"}
    assert plan[2].args == [[Reference(1, ("a b",)), Reference(2, ("items", 0, "sku"))]]
    assert plan[2].kwargs == {"from": True}


def test_numbering_continues_even_when_a_repair_starts_again_from_one():
    assert render_plan(parse_plan("1. a($3.id)\n2. b($1.id)", start=5)) == "5. a($3.id)\n6. b($5.id)"


def test_unnumbered_calls_with_dotted_names_in_a_code_fence():
    assert (
        render_plan(parse_plan("```\nmath.hypot(x=-3)\n\nget-it($1)\n```"))
        == "1. math.hypot(x=-3)\n2. get-it($1)"
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "open({path!r}, 'w')",
        "x=[open({path!r}, 'w')]",
        "f'{{open({path!r}, \"w\")}}'",
        "1) or open({path!r}, 'w'",
    ],
)
def test_code_is_never_evaluated(arguments, tmp_path):
    path = tmp_path / "made"
    [call] = parse_plan(f"1. tool({arguments.format(path=str(path))})")
    assert call.problem
    assert not path.exists()


@pytest.mark.parametrize(
    "line", ["hello", "a(x=1, x=2)", "a(**{})", "a(1e999)", f"a({'[' * 5000})", "a()(1)"]
)
def test_a_malformed_line_ends_the_plan(line):
    plan = parse_plan(f"1. ok()\n{line}\n3. never()")
    assert [bool(call.problem) for call in plan] == [False, True]


def test_a_line_cut_at_the_token_limit_is_not_a_call_even_if_it_parses():
    assert [bool(call.problem) for call in parse_plan("1. a()\n2. b()", cut=True)] == [False, True]
    assert not parse_plan("1. a()\n", cut=True)[0].problem


def test_nothing_follows_an_ending():
    assert [call.tool for call in parse_plan("answer(3)\na()")] == ["answer"]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(VALUES)
def test_any_json_value_survives_rendering(value):
    [call] = parse_plan(render_plan([Call(1, "tool", [], {"x": value})]))
    assert call.kwargs == {"x": value}


@given(st.text(alphabet="1a.$()[]{}\"'\\=,:- \n\0"))
def test_any_text_parses_to_calls_numbered_in_order(text):
    plan = parse_plan(f"a({text})", start=4)
    assert [call.number for call in plan] == list(range(4, 4 + len(plan)))
