import pytest

from misstep.envs.alignment import aligned
from scenes import execute

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
TEXTS = {"type": "array", "items": TEXT}


@pytest.mark.parametrize(
    ("value", "schema", "expected"),
    [
        ("12", INTEGER, 12),
        (12.0, INTEGER, 12),
        ("-1.5", {"type": "number"}, -1.5),
        ("True", {"type": "boolean"}, True),
        (90210, TEXT, "90210"),
        ("RED ", {"enum": ["red", "blue"]}, "red"),
        ("mug", TEXTS, ["mug"]),
        ('["mug", 7]', TEXTS, ["mug", "7"]),
        ('{"n": "3"}', {"type": "object", "properties": {"n": INTEGER}}, {"n": 3}),
        ("3", {"anyOf": [INTEGER, {"type": "null"}]}, 3),
        ("3", {"type": ["integer", "null"]}, 3),
    ],
)
def test_a_value_with_one_meaning_is_converted(value, schema, expected):
    assert repr(aligned(value, schema)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "schema"),
    [
        ("007", INTEGER),
        ("1,500", INTEGER),
        (12.5, INTEGER),
        (True, TEXT),
        (1.10, TEXT),
        (1, {"type": "boolean"}),
        ("mug, pen", TEXTS),
        (None, TEXTS),
        ("aB", {"enum": ["ab", "AB"]}),
        ("3", {"anyOf": [INTEGER, TEXT]}),
        (3, {"anyOf": [TEXT, TEXTS]}),
    ],
)
def test_a_value_that_could_mean_something_else_is_left_alone(value, schema):
    assert repr(aligned(value, schema)) == repr(value)


class Listed:
    def list_tools(self):
        item = {"type": "object", "properties": {"count": INTEGER | {"minimum": 1}}}
        properties = {"speed": {"enum": ["slow", "fast"]}, "items": {"type": "array", "items": item}}
        properties["note"] = {"$ref": "elsewhere.json"}
        return [{"name": "order", "parameters": {"type": "object", "properties": properties}}]

    def call_tool(self, name, arguments):
        return arguments


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ('speed="quick"', '`speed` must be one of "slow", "fast", not "quick"'),
        ('items=[{"count": "two"}]', '`items[0].count` must be an integer, not "two"'),
        ('items=[{"count": 0}]', "`items[0].count` is refused: 0 is less than the minimum of 1"),
    ],
)
def test_an_argument_that_cannot_be_converted_gets_an_error_that_names_the_fix(arguments, error):
    [step] = execute(Listed, f"order({arguments})")
    assert (step.status, step.error) == ("invalid", error)


def test_the_tool_gets_the_converted_arguments_even_where_its_schema_cannot_be_read():
    [step] = execute(Listed, 'order(speed="Fast", items={"count": "2"}, note=1)')
    assert step.result == {"speed": "fast", "items": [{"count": 2}], "note": 1}
