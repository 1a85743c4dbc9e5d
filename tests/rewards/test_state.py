import dataclasses
import sqlite3
import time
from collections import defaultdict

import httpx2
import numpy as np
import pandas as pd
import pytest

from misstep import Task, UserError, tool
from misstep.core import limits
from misstep.rewards.answer_matching import same_answer
from misstep.rollouts.metrics import measure
from scenes import play, runner_for


@dataclasses.dataclass(slots=True)
class Bins:
    _counts: dict


def database(key=""):
    (db := sqlite3.connect(":memory:")).execute(f"create table bins(id {key}, count)")
    db.executemany("insert into bins values(?, 5)", [(n,) for n in range(100)])
    db.row_factory = lambda cursor, row: {"row": row}
    return db


def in_sql(db, bin, count):
    db.execute("update bins set count = ? where id = ?", (count, bin))


STORES = {
    "sqlite": (database, in_sql),
    "sqlite with a key": (lambda: database("primary key"), in_sql),
    "frame": (
        lambda: pd.DataFrame({"count": [5] * 100}),
        lambda df, bin, n: df.loc.__setitem__((bin, "count"), n),
    ),
    "array": (lambda: np.full(2000, 5), np.ndarray.__setitem__),
    "set": (set, lambda bins, bin, count: bins.add((bin, count))),
    "dataclass": (lambda: Bins({}), lambda bins, bin, count: bins._counts.update({bin: count})),
}


def solved(factory, plan, solution="put(40, 7)", **task):
    return play(runner_for(factory), Task(goal="g", solution=solution, **task), plan).success


@pytest.mark.parametrize("attribute", ["stock", "_stock"])
@pytest.mark.parametrize("kind", STORES)
def test_state_is_compared_by_value_wherever_it_is_kept(kind, attribute):
    make, change = STORES[kind]

    class Store:
        def reset(self):
            setattr(self, attribute, make())

        def put(self, bin: int, count: int):
            change(getattr(self, attribute), bin, count)

    plans = ["put(40, 7)", "put(41, 7)", "put(40, 7)\nput(50, 0)"]
    assert [solved(Store, f'{plan}\nanswer("done")', answer="done") for plan in plans] == [True, False, False]
    assert solved(Store, "put(41, 7)\nput(40, 7)", "put(40, 7); put(41, 7)")


class Audited:
    def reset(self):
        self._stock, self._folder, self.total = defaultdict(int), f"scratch-{time.time_ns()}", 0.0

    @tool(read_only=True)
    def count(self, bin: int):
        return self._stock[bin]

    def put(self, bin: int, count: int):
        self._stock[bin], self._changed_at = count, str(time.time_ns())

    def pay(self, amount: float):
        self.total += amount


def test_private_times_and_what_reads_change_do_not_fail_a_task_and_hide_no_write():
    assert solved(Audited, "put(40, 7)")
    assert solved(Audited, "count(3)\nput(40, 7)")
    assert not solved(Audited, "put(41, 7)\ncount(3)\nput(40, 7)")
    assert not solved(Audited, "count(3)")


def test_the_order_of_a_sum_does_not_matter():
    assert solved(Audited, "pay(0.3)\npay(0.2)\npay(0.1)", "pay(0.1); pay(0.2); pay(0.3)")


def test_where_state_cannot_be_read_every_possible_write_counts():
    class Remote:
        def reset(self):
            self._client = object.__new__(httpx2.Client)

        def put(self, bin: int, count: int):
            pass

        @tool(read_only=True)
        def count(self, bin: int):
            return 5

    plans = ["count(1)\nput(40, 7)", "put(40, 7)\nput(3, 0)", "count(40)"]
    assert [solved(Remote, f'{plan}\nanswer("ok")', answer="ok") for plan in plans] == [True, False, False]


def test_state_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "VALUES", 50)

    class Store:
        def reset(self):
            self._db = database()

    with pytest.raises(UserError, match="snapshot"):
        solved(Store, "", None, answer=1)


@pytest.mark.parametrize(
    ("given", "expected", "is_same"),
    [
        (20.5, "20.50", True),
        (1500, "1,500", True),
        ([1500.0, "Caf\u00e9"], ["1,500", "cafe\u0301"], True),
        (0.1 + 0.2, 0.3, True),
        (7, "007", False),
        (15, "1,5", False),
        (True, 1, False),
        (10**17, 10**17 + 1, False),
        (False, "NO", False),
    ],
)
def test_numbers_and_unicode_forms_match_by_value(given, expected, is_same):
    assert same_answer(given, expected) == is_same


def test_a_checker_that_raises_on_a_wrong_answer_has_failed_it_and_an_outage_has_not():
    def checker(task, env, answer):
        if answer == "down":
            raise ConnectionError
        return answer is not None and int(answer) == 4

    runner = runner_for(Audited, checker=checker)
    episodes = [play(runner, Task(goal="g"), f"answer({a})") for a in ["4"] * 2 + ['"four"'] * 8 + ['"down"']]
    measures = measure(episodes)
    assert [measures[key] for key in ("success", "n", "checker_errors", "excluded")] == [0.2, 10, 8, 1]


def test_an_outage_that_the_solution_does_not_meet_is_the_agents_failure():
    class Web:
        def reset(self):
            self.seen = []

        def fetch(self, host: str):
            if host != "shop":
                raise ConnectionError(f"no route to {host}")
            self.seen.append(host)

    assert solved(Web, 'fetch("shp")', 'fetch("shop")') is False
    assert solved(Web, 'fetch("shp")', None, answer=1) is None
