import json

import pytest

from misstep import tool
from misstep.data.results import observation_of, value_of
from scenes import execute

FAILED = [
    '{"status": "failed"}',
    "{'error': 'boom'}",
    '{"success": false, "id": 7}',
    '{"data": null, "errors": [{"message": "no"}]}',
    "Error: no such card",
    "KeyError: 'id'",
    "An error occurred while running the tool. Please try again. Error: boom",
]
WORKED = [
    "Error-free payment of $5",
    "Failed attempts: 0. Charged $5.",
    "Exception approved, and charged",
    "Error: none. Charged $5.",
    '{"ok": true, "error": "slow, but charged"}',
    '{"errors": 0, "id": 7}',
]
IN_DOUBT = ["Failed to send the receipt", '{"id": 7, "status": "failed"}', "Error: read timed out"]


def twice(text, read_only=False):
    class Till:
        @tool(read_only=read_only)
        def charge(self):
            made.append(1)
            return value_of(text)

    made = []
    return [step.status for step in execute(Till, "charge()", "charge()")], len(made)


@pytest.mark.parametrize("text", FAILED)
def test_a_marked_failure_is_one_in_a_log_and_from_a_tool_alike(text):
    assert observation_of(value_of(text)).status == "error"
    assert twice(text) == (["error", "error"], 2)


@pytest.mark.parametrize("text", WORKED)
def test_a_result_that_begins_like_an_error_is_not_one(text):
    assert observation_of(value_of(text)).ok
    assert twice(text) == (["ok", "reused"], 1)


@pytest.mark.parametrize("text", IN_DOUBT)
def test_a_side_effect_is_not_repeated_on_a_guess(text):
    assert twice(text) == (["unknown", "unknown"], 1)


def test_a_mark_beside_the_result_decides_and_a_read_may_find_a_failure():
    assert observation_of("Error: disk full", is_error=False).ok
    assert not observation_of("fine", is_error=True).ok
    assert twice(json.dumps({"id": 7, "status": "failed"}), read_only=True)[0] == ["ok", "ok"]


@pytest.mark.parametrize("error", [ConnectionResetError(), type("ReadTimeout", (OSError,), {})()])
def test_a_write_that_was_cut_off_is_not_made_again(error):
    class Till:
        def charge(self):
            made.append(1)
            raise error

    made = []
    assert ([step.status for step in execute(Till, "charge()", "charge()")], made) == (["unknown"] * 2, [1])
