import asyncio
import dataclasses
import datetime
import sqlite3
import sys
import threading
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from misstep import Task, record_usage, tool
from misstep.agents.spec import RolloutSpec
from misstep.envs.classes import MAX_RESULT_CHARS, Environments
from misstep.envs.schema import inlined
from misstep.types.episode import Stop
from misstep.types.messages import Status
from misstep.types.plan import Call, parse_plan
from scenes import SOLVED, Scripted, execute, play, runner_for


class Address(BaseModel):
    city: str


@dataclasses.dataclass
class Parcel:
    id: int
    city: str


class Post:
    def send(
        self, to: Address, speed: Literal["slow", "fast"] = "slow", tags: list[int] | None = None
    ) -> Parcel:
        """Send a parcel. It cannot be called back."""
        return Parcel(1, to.city)

    def odd(self):
        loop = []
        loop.append(loop)
        return {"when": datetime.date(2030, 1, 2), "nan": float("nan"), "set": {2, 1}, "loop": loop}

    def huge(self):
        return "x" * 5_000_000

    def quits(self):
        sys.exit(1)

    async def hangs(self):
        await asyncio.Event().wait()

    def asks_a_model(self):
        record_usage(prompt_tokens=1000, completion_tokens=500)

    @property
    def size(self):
        return 1

    def _private(self):
        pass

    def close(self):
        pass


def test_public_methods_become_signatures():
    async def tools():
        async with Environments(Post, 1).open(Task(goal="g", tools=["send"])) as env:
            return env.tools

    [send] = asyncio.run(tools()).values()
    expected = 'send(to: {city}, speed?: "slow"|"fast", tags?: list[int]) -> id, city  # Send a parcel.'
    assert send.signature("summaries") == expected


@pytest.mark.parametrize("name", ["size", "_private", "close", "reset"])
def test_other_members_cannot_be_called(name):
    assert execute(Post, f"{name}()")[0].status is Status.INVALID


def test_arguments_and_results_are_converted():
    assert execute(Post, 'send({"city": "Rome"})')[0].result == {"id": 1, "city": "Rome"}
    assert execute(Post, "odd()")[0].result == {
        "when": "2030-01-02",
        "nan": "nan",
        "set": [1, 2],
        "loop": ["..."],
    }


def test_a_huge_result_is_cut_and_marked():
    result = execute(Post, "huge()")[0].result
    assert len(result) < MAX_RESULT_CHARS + 50
    assert result.endswith("characters cut]")


def test_a_tool_that_exits_or_hangs_does_not_stop_the_run():
    log = execute(Post, "quits()", "hangs()", "odd()", timeout=0.5)
    assert [step.status for step in log] == [Status.ERROR, Status.UNKNOWN, Status.OK]


def test_tokens_that_a_tool_spends_count_in_the_cost():
    cost = play(runner_for(Post), Task(goal="g", answer=1), "asks_a_model()").cost
    assert (cost.prompt_tokens, cost.model_calls, cost.tool_calls) == (1000, 2, 1)


def test_a_sqlite_connection_works_from_parallel_reads():
    class Database:
        def reset(self):
            self._db = sqlite3.connect(":memory:")

        @tool(read_only=True)
        def add(self, n: int):
            return self._db.execute("select 1 + ?", (n,)).fetchone()[0]

    assert [step.result for step in execute(Database, "add(1)\nadd(2)\nadd(3)")] == [2, 3, 4]


@pytest.mark.parametrize("trouble", ["none", "reset", "checker", "policy"])
def test_every_episode_gets_fresh_state_and_is_closed_on_every_path(trouble):
    opened, closed = [], []

    class Jar:
        def reset(self, beans):
            opened.append(self)
            self.beans = beans
            assert trouble != "reset"

        def add(self):
            self.beans.append(1)

        def close(self):
            closed.append(self)

    def checker(task, env, answer):
        assert trouble != "checker"
        return env.beans == [1]

    runner, jobs = runner_for(Jar, checker=checker), [RolloutSpec(Task(goal="g", setup={"beans": []}))] * 3
    if trouble == "policy":
        with pytest.raises(IndexError):
            runner.run(jobs, {"planner": Scripted()})
    else:
        episodes = runner.run(jobs, {"planner": Scripted("add()"), "critic": Scripted(SOLVED)})
        expected = (True, Stop.FINISHED) if trouble == "none" else (None, Stop.BROKEN)
        assert [(episode.success, episode.stop) for episode in episodes] == [expected] * 3
    assert len(opened) == 3
    assert set(closed) == set(opened)


def test_an_async_tool_that_exits_or_blocks_costs_only_its_own_call():
    release = threading.Event()

    class Rude:
        async def quits(self):
            await asyncio.gather(self._exit())

        async def _exit(self):
            sys.exit(1)

        async def blocks(self):
            release.wait()

        async def works(self):
            pass

    try:
        log = execute(Rude, "quits()", "blocks()", "works()", timeout=0.5)
    finally:
        release.set()
    assert [step.status for step in log] == [Status.ERROR, Status.UNKNOWN, Status.OK]


def test_async_tools_keep_one_event_loop_from_run_to_run():
    loops = []

    class Client:
        async def get(self):
            loops.append(asyncio.get_running_loop())

    for _ in range(2):
        execute(Client, "get()")
    assert loops[0] is loops[1] and not loops[0].is_closed()


def test_a_pydantic_field_gives_its_default_and_its_bounds():
    class Garden:
        def water(self, plant: str = Field(description="Which"), cups: int = Field(default=2, ge=1)):
            return f"{cups} cups"

    log = execute(Garden, 'water("fern")', "water()", 'water("fern", 0)')
    assert [step.result or step.status for step in log] == ["2 cups", Status.INVALID, Status.INVALID]


@pytest.mark.parametrize("name", ["$top", "page[size]", "a b", "x=y", '"', "1", "$1", "\u00e9"])
def test_an_argument_may_have_any_name(name):
    call = Call(1, "list-notes", kwargs={"first": "a=b", name: 2})
    assert parse_plan(str(call))[0].kwargs == call.kwargs


def test_any_local_reference_in_a_schema_is_followed():
    spot = {
        "type": "object",
        "properties": {"bed": {"type": "integer"}, "next": {"$ref": "#/properties/from"}},
    }
    properties = {
        "from": spot,
        "to": {"$ref": "#/properties/from", "description": "End"},
        "x": {"$ref": "a.json"},
    }
    shown = inlined({"properties": properties})["properties"]
    assert (shown["to"]["properties"]["bed"], shown["to"]["description"], shown["x"]) == (
        {"type": "integer"},
        "End",
        {},
    )
