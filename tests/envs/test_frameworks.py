import asyncio
import json
import sqlite3

import numpy as np
import pandas as pd
import pytest
from agents import RunContextWrapper, function_tool
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
from langchain_core.tools import tool as langchain_tool

import misstep
from misstep.config.schema import Config
from misstep.core.values import as_data
from misstep.envs.loading import environments_of
from misstep.types.messages import Status

both = pytest.mark.parametrize("decorate", [langchain_tool, function_tool])
MODULE = '''
{}

CUPS = {{}}

@tool
def water(plant: str, cups: int) -> int:
    """Water a plant."""
    CUPS[plant] = CUPS.get(plant, 0) + cups
    return CUPS[plant]

TOOLS = [water]
'''


def use(tools, *calls):
    """Return the tools as misstep describes them, what each call gave, and the state afterwards."""

    async def run():
        environments = environments_of(tools, Config(model="m", env="none", tasks="t"))
        async with environments.open(misstep.Task(goal="g")) as env:
            return env.tools, [(await env.run([call]))[0] for call in calls], await env.state()

    return asyncio.run(run())


@pytest.mark.parametrize(
    "line", ["from langchain_core.tools import tool", "from agents import function_tool as tool"]
)
def test_a_modules_tools_load_as_they_are_and_start_fresh(tmp_path, line):
    (path := tmp_path / "garden.py").write_text(MODULE.format(line))
    for _ in range(2):
        tools, [watered], state = use(str(path), ("water", {"plant": "fern", "cups": "2"}))
        assert [tool.signature("full") for tool in tools.values()] == [
            "water(plant, cups: int)  # Water a plant."
        ]
        assert (watered.result, state) == (2, {"CUPS": {"fern": 2}})


@both
def test_sync_and_async_tools_return_data_and_raise_errors(decorate):
    @decorate
    def pour(cups: int = 2, note: str | None = None) -> dict:
        """Pour."""
        return {"left": 6 // cups}

    @decorate
    async def drain(cups: int) -> list:
        """Drain."""
        raise ConnectionError("no tap")

    def plain() -> int:
        return 1

    calls = ("pour", {}), ("pour", {"cups": 0}), ("pour", {"cups": "x"}), ("drain", {"cups": 1})
    tools, seen, _ = use([pour, drain, plain], *calls)
    assert set(tools) == {"pour", "drain", "plain"} and tools["pour"].required == []
    assert [step.status for step in seen[1:]] == [Status.ERROR, Status.INVALID, Status.DOWN]
    assert seen[0].result == {"left": 3} and "by zero" in seen[1].error


@both
def test_marks_go_above_or_below_the_frameworks_decorator(decorate):
    @misstep.tool(read_only=True)
    @decorate
    def above() -> int:
        """Read."""

    @decorate
    @misstep.tool(read_only=True, timeout=3)
    def below() -> int:
        """Read."""

    tools, _, _ = use([above, below])
    assert [(tool.read_only, tool.timeout) for tool in tools.values()] == [(True, None), (True, 3)]


def test_attributes_of_a_class_or_instance_are_tools_under_their_own_names():
    class Garden:
        echo = Tool(name="garden.echo", description="Echo.", func=lambda text: text)

        def __init__(self):
            self.cups = 0
            self.adder = StructuredTool.from_function(self.add, name="garden.add")

        def add(self, cups: int) -> int:
            """Add water."""
            self.cups += cups
            return self.cups

    for garden in (Garden, Garden, Garden()):
        tools, seen, _ = use(garden, ("garden.add", {"cups": 2}), ("garden.echo", {"tool_input": "hi"}))
        assert list(tools) == ["garden.echo", "garden.add"]
        assert [step.result for step in seen] == [2, "hi"]


def test_an_error_handler_hides_no_error_and_the_tool_keeps_its_state():
    class Tap(BaseTool):
        name: str = "tap"
        description: str = "Open the tap."
        turns: int = 0

        def _run(self, by: int) -> int:
            self.turns += by
            if self.turns > 1:
                raise ToolException("it is fully open")
            return self.turns

    tap = Tap(handle_tool_error=True)
    _, [first, second], _ = use([tap], *[("tap", {"by": 1})] * 2)
    assert (first.result, second.status, second.error) == (1, Status.ERROR, "it is fully open")
    assert tap.turns == 2 and tap.handle_tool_error


def test_the_sdks_context_is_no_argument_and_its_approvals_are_not_skipped():
    def who(context: RunContextWrapper, name: str) -> str:
        return name

    tools, [step], _ = use([function_tool(who)], ("who", {"name": "Ana"}))
    assert (list(tools["who"].properties), step.result) == (["name"], "Ana")
    with pytest.raises(misstep.UserError, match="`who` sets `needs_approval`"):
        use([function_tool(who, needs_approval=True)])
    with pytest.raises(misstep.UserError, match="Two tools are called `who`"):
        use([function_tool(who), function_tool(who)])


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    plant (str): Its name.\n    cups (int, optional): How much.\n\nReturns:\n    The cups.",
        "Parameters\n----------\nplant : str\n    Its name.\ncups : int, optional\n    How much.",
    ],
)
def test_a_whole_docstring_is_split_between_the_tool_and_its_arguments(sections):
    def water(plant, cups=None):
        return cups

    water.__doc__ = f"Water a plant.\n\n{sections}"
    calls = [("water", {"plant": "fern", "cups": cups}) for cups in ("2", None)]
    tools, seen, _ = use([langchain_tool(water)], *calls)
    assert tools["water"].signature("full") == (
        "water(plant, cups?: int)  # Water a plant.\n  plant: Its name.\n  cups: How much."
    )
    assert [(step.result, step.error or None) for step in seen] == [(2, None), (None, None)]


FRAME = pd.DataFrame({"bin": ["a", "b"], "count": [1, None], "at": pd.to_datetime(["2024-01-02", None])})


@pytest.mark.parametrize(
    ("value", "data"),
    [
        ({"bins": np.arange(2), "total": np.arange(2).sum()}, {"bins": [0, 1], "total": 1}),
        ([np.True_, np.float32(0.5), np.str_("a"), np.eye(1)], [True, 0.5, "a", [[1.0]]]),
        (np.array(["2024-01-02"], "datetime64[ns]"), ["2024-01-02T00:00:00.000000000"]),
        (FRAME[1:], [{"bin": "b", "count": None, "at": None}]),
        (FRAME[:1].set_index("bin"), [{"bin": "a", "count": 1.0, "at": "2024-01-02 00:00:00"}]),
        ([FRAME["bin"], FRAME["bin"].values, FRAME.columns[:1]], [["a", "b"], ["a", "b"], ["bin"]]),
        (FRAME.groupby("bin").size(), {"a": 1, "b": 1}),
        ([pd.NA, pd.NaT, range(2), {"a": 1}.keys()], [None, None, [0, 1], ["a"]]),
    ],
)
def test_arrays_and_frames_become_json_data(value, data):
    assert json.dumps(as_data(value)) == json.dumps(data)


def test_a_result_uses_up_its_cursors_and_generators_but_reading_state_does_not():
    class Store:
        def reset(self):
            self.ids = (n for n in range(3))
            self._database = sqlite3.connect(":memory:")
            self._database.row_factory = sqlite3.Row

        def rows(self):
            return {"rows": self._database.execute("select 1 as n"), "ids": self.ids}

        async def stream(self):
            yield np.int64(1)

    _, seen, _ = use(Store, ("rows", {}), ("stream", {}))
    assert [step.result for step in seen] == [{"rows": [{"n": 1}], "ids": [0, 1, 2]}, [1]]
    as_data(ids := (n for n in range(3)))
    assert next(ids) == 0
