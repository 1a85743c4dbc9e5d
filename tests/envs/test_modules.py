import json

import pytest

from misstep.config.reader import read_config
from misstep.rollouts.runner import RolloutRunner
from misstep.types.task import Task
from scenes import execute, play

FUNCTIONS = '''
import enum
import logging
from os.path import join

from pydantic import BaseModel

log = logging.getLogger(__name__)
parcels = []


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(BaseModel):
    city: str
    floor: int = 0


def ship(to: list[Address], speed: Speed | None = None) -> int:
    """Send parcels."""
    parcels.extend([own.city, own.floor, speed is Speed.FAST] for own in to)
    return len(parcels)
'''
SHIP = 'ship([{"city": "Rome", "floor": "2"}], speed="fast")'
COUNTER = """
import random

seen = []

class Counter:
    {shared}
    def reset(self):
        {start}
    def add(self, n: int):
        {add}
"""


@pytest.fixture
def own(tmp_path):
    def write(code, env, *tasks):
        (tmp_path / "own.py").write_text(code)
        (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, tasks)))
        (tmp_path / "c.yaml").write_text(f"model: m\nformat: plan\nenv: own.py{env}\ntasks: t.jsonl\n")
        return tmp_path / "c.yaml"

    return write


def test_a_modules_own_functions_are_tools_and_its_globals_start_fresh(own, cli):
    config = own(FUNCTIONS, "", {"goal": "Send it to Rome.", "solution": SHIP})
    assert (
        'ship(to: list[{city, floor}], speed?: "slow"|"fast")  # Send'
        in cli("check", config)["prompt"]["text"]
    )
    runner = RolloutRunner(read_config(config))
    [task] = runner.splits.train
    assert [(e.success, e.steps[0].result) for e in (play(runner, task, SHIP) for _ in "ab")] == [
        (True, 1)
    ] * 2
    assert not play(runner, task, SHIP.replace("fast", "slow")).success
    assert "`to.city`: Field required" in play(runner, task, "ship([{}])").steps[0].error
    runner.checker = lambda task, env, answer: env.parcels == [["Rome", 2, True]]
    assert play(runner, task, SHIP).success


def test_names_may_hold_dots_and_dashes():
    class Listed:
        def list_tools(self):
            return [{"name": "web.get-page", "parameters": {"properties": {"max-age": {}, "a.b": {}}}}]

        def call_tool(self, name, arguments):
            return arguments

    [step] = execute(Listed, 'web.get-page(max-age=-1, a.b="c-d=e")')
    assert step.result == {"max-age": -1, "a.b": "c-d=e"}


def test_what_a_trl_environment_says_on_reset_reaches_the_prompt(own):
    code = (
        "class Count:\n def reset(self, **row): self.n = 0; return 'Stop at 3.'\n def up(self): self.n += 1"
    )
    runner = RolloutRunner(
        read_config(own(code + "\n def get_reward(self): return float(self.n == 3)", ":Count"))
    )
    episode = play(runner, Task(goal="Count."), "up()\nup()\nup()")
    assert episode.success and "Stop at 3." in episode.turns[0].prompt[-1]["content"]


@pytest.mark.parametrize(
    ("shared", "start", "add", "message"),
    [
        (
            "items = []",
            "pass",
            "self.items.append(n)",
            "state leaks between resets of Counter.*`class.items.0`",
        ),
        ("", "self.items = seen", "self.items.append(n)", "state leaks between resets.*`items.0`"),
        ("", "self.n = random.random()", "self.n += n", "starts differently from run to run: `n`"),
        ("", "self.n = 0", "self.n += n; return random.random()", "differently the second time: `step 1`"),
    ],
)
def test_check_fails_on_state_that_leaks_or_varies(own, cli, shared, start, add, message):
    import re

    code = COUNTER.format(shared=shared, start=start, add=add)
    assert re.search(
        message, cli("check", own(code, ":Counter", {"goal": "g", "solution": "add(1)"}))["error"]
    )


def test_check_warns_of_a_task_that_doing_nothing_solves(own, cli):
    code = COUNTER.format(shared="", start="self.n = 0", add="self.n += n")
    tasks = [{"goal": f"Add {n}.", "solution": f"add({n})"} for n in range(1, 9)]
    warnings = cli("check", own(code, ":Counter", *tasks, {"goal": "Wait.", "solution": []}))["warnings"]
    assert any("Doing nothing solves 1 tasks" in own and "t.jsonl:9" in own for own in warnings)
