import asyncio
import threading

import pytest

from misstep import tool
from misstep.types.messages import Status
from scenes import execute


@pytest.fixture
def bank():
    class Bank:
        paid = []  # noqa: RUF012
        never = threading.Event()

        @tool(read_only=True)
        def find(self, name: str):
            if name != "Ana":
                raise ValueError("no such account")
            return {"id": 7}

        def pay(self, account: int):
            self.paid.append(account)
            return {"receipt": len(self.paid)}

        @tool(idempotent=True)
        def freeze(self, account: int):
            self.paid.append("freeze")

        @tool(timeout=0.2)
        def wire(self, account: int):
            self.paid.append("wire")
            self.never.wait()

    yield Bank
    Bank.never.set()


def test_an_error_stops_its_dependants_and_later_side_effects_but_not_other_reads(bank):
    log = execute(bank, 'find("Bob")\nfind($1.id)\npay(3)\nfind("Ana")\nanswer(1)')
    assert [(step.number, step.status) for step in log] == [(1, Status.ERROR), (4, Status.OK)]
    assert bank.paid == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("fnd('Ana')", "no tool `fnd`. Did you mean `find`?"),
        ("pay(acount=1)", "Did you mean `account`?"),
        ("pay()", "pay needs `account`"),
        ("pay(1, 2)", "too many arguments for pay(account: int)"),
        ("pay('seven')", "`account`: Input should be a valid integer"),
        ("pay($1.number)", "$1.number does not exist; it has id"),
        ("pay($9.id)", "step 9 has no result"),
        ("Sure, I can help!", "not a call"),
    ],
)
def test_bad_model_output_becomes_an_observation_that_names_the_fix(bank, call, message):
    step = execute(bank, f'find("Ana")\n{call}')[-1]
    assert step.status is Status.INVALID
    assert message in step.error
    assert bank.paid == []


def test_a_replan_does_not_repeat_a_side_effect_but_can_use_its_result(bank):
    log = execute(bank, "pay(7)\nfreeze(7)", "3. pay(account=7)\n4. freeze(7)\n5. answer($3.receipt)")
    assert bank.paid == [7, "freeze", "freeze"]
    assert log[2].status is Status.REUSED
    assert log[-1].arguments == {"value": 1}


def test_a_plan_may_make_the_same_call_more_often_than_was_done_before(bank):
    execute(bank, "pay(7)", "pay(7)\npay(7)")
    assert bank.paid == [7, 7]


def test_a_side_effect_that_timed_out_is_unknown_and_never_tried_again(bank):
    log = execute(bank, "wire(7)", "wire(7)", "pay(1)")
    assert [step.status for step in log] == [Status.UNKNOWN, Status.UNKNOWN, Status.OK]
    assert "unknown" in log[1].error
    assert bank.paid == ["wire", 1]


def test_independent_reads_overlap_whether_sync_or_async():
    class Meeting:
        def reset(self):
            self._threads, self._tasks = threading.Barrier(2, timeout=4), asyncio.Barrier(2)

        @tool(read_only=True)
        def blocking(self):
            self._threads.wait()

        @tool(read_only=True)
        async def awaiting(self):
            await self._tasks.wait()

    assert [step.status for step in execute(Meeting, "blocking()\nblocking()\nawaiting()\nawaiting()")] == [
        "ok"
    ] * 4
