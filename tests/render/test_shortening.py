import json

from hypothesis import given
from hypothesis import strategies as st

from misstep.render.shortening import shorten_result

ROWS = [
    {
        "body": f"Dear Sam, {'so ' * 60}{n}",
        "email_id": f"{n:08}",
        "box": "inbox",
        "sender": f"p{n}@example.com",
    }
    for n in range(10)
]
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=300),
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(st.sampled_from(["id", "a", "b"]), inner),
    max_leaves=30,
)


def test_a_result_that_fits_is_left_alone_and_a_table_loses_nothing():
    whole = json.dumps(ROWS)
    assert shorten_result(ROWS, None) == shorten_result(ROWS, len(whole)) == whole
    table = json.loads(shorten_result(ROWS, len(whole) - 1))
    assert [
        dict(zip(table["columns"], row, strict=True)) | table["in every row"] for row in table["rows"]
    ] == ROWS


def test_texts_are_cut_before_columns_go_and_columns_before_rows():
    cut, narrow, few = (json.loads(shorten_result(ROWS, limit)) for limit in (1200, 450, 200))
    assert cut["columns"] == ["body", "email_id", "sender"]
    assert cut["rows"][0][0].startswith("Dear Sam") and "...[+" in cut["rows"][0][0]
    assert 1150 < len(shorten_result(ROWS, 1200)) <= 1200
    assert (narrow["columns left out"], len(narrow["rows"])) == (["body"], 10)
    assert (few["columns"], len(few["rows"]) + few["rows left out"]) == (["email_id"], 10)


def test_json_that_a_tool_returns_as_text_is_shortened_by_its_structure_too():
    assert shorten_result(json.dumps(ROWS), 450) == shorten_result(ROWS, 450)


def test_a_long_record_keeps_its_id():
    record = {f"field {n}": n for n in range(200)} | {"orderId": "A7"}
    shown = json.loads(shorten_result(record, 200))
    assert (shown["orderId"], len(shown) - 1 + shown["fields left out"]) == ("A7", 201)


@given(VALUES, st.integers(200, 600))
def test_any_result_comes_out_on_one_line_within_the_limit(value, limit):
    text = shorten_result(value, limit)
    assert len(text.splitlines()) == 1
    assert len(text) <= limit + 40
