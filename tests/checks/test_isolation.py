import asyncio
import json

import pytest

from misstep import Task, UserError
from misstep.agents.spec import scripted
from misstep.algorithms.examples import Examples
from misstep.checks.tasks import check
from misstep.cli.commands import sized_runner
from misstep.config.schema import Config
from misstep.envs.loading import environments_of

NOTE = """
import pathlib, sqlite3
HERE = pathlib.Path(__file__).parent

def _note(text):
    with (HERE / "calls.txt").open("a") as file:
        file.write(text + "\\n")
"""
SHARED = """
class Desk:
    def reset(self):
        self._db = sqlite3.connect(HERE / "desk.sqlite", isolation_level=None)
        self._db.executescript("pragma synchronous = off; drop table if exists moved; create table moved(id)")

    def move(self, id: int):
        self._db.execute("insert into moved values(?)", (id,))
"""
GLOBAL = """
MOVED = []

class Desk:
    def reset(self):
        MOVED.clear()

    def move(self, id: int):
        MOVED.append(id)

    def snapshot(self):
        return MOVED
"""
REAL = """
class Desk:
    def __init__(self):
        self.url = "https://desk.example"
        {more}

    def move(self, id: int):
        _note("move")

    def erase(self, id: int):
        _note("erase")
"""


@pytest.fixture
def config(tmp_path):
    def write(code, env="tools.py:Desk"):
        (tmp_path / "tools.py").write_text(NOTE + code)
        tasks = (json.dumps({"goal": f"Move {n}.", "solution": f"move({n})"}) for n in range(20))
        (tmp_path / "tasks.jsonl").write_text("\n".join(tasks))
        (tmp_path / "config.yaml").write_text(
            f"{{model: none, format: plan, env: '{env}', tasks: tasks.jsonl}}"
        )
        return tmp_path / "config.yaml"

    return write


def calls(folder):
    return (folder / "calls.txt").read_text().split() if (folder / "calls.txt").exists() else []


@pytest.mark.parametrize(
    ("code", "is_shared"),
    [(SHARED, True), (GLOBAL, True), (SHARED.replace('HERE / "desk.sqlite"', '":memory:"'), False)],
)
def test_instances_that_share_state_run_in_turn(config, code, is_shared):
    check(runner := sized_runner(config(code), []))
    episodes = runner.run([scripted(task, task.solution[0]) for task in runner.splits.train], {})
    assert (runner.environments.is_shared, {episode.success for episode in episodes}) == (is_shared, {True})


@pytest.mark.parametrize(
    ("code", "env", "made"),
    [
        (REAL.format(more=""), "tools.py:Desk", 0),
        (REAL.format(more="self.headers = {}"), "tools.py:Desk", 1),
        ("def move(id: int):\n    _note('move')", "tools.py", 0),
    ],
)
def test_tools_whose_effects_are_real_are_refused_before_they_are_called_again_and_again(
    cli, config, tmp_path, code, env, made
):
    assert "allow_side_effects" in cli("check", config(code, env))["error"]
    assert len(calls(tmp_path)) == made


def test_where_real_effects_are_allowed_no_wrong_call_or_undo_is_made_up(config, tmp_path):
    check(runner := sized_runner(config(REAL.format(more="")), ["allow_side_effects=true"]))
    examples, task = Examples(runner), runner.splits.train[0]
    assert examples.repair(task, examples.mistaken(task, "move(99)")) == []
    assert not any(examples.broken(task, str(key)) for key in range(10))
    assert set(calls(tmp_path)) == {"move"}


def test_live_tools_are_never_copied_for_a_search():
    def send(to: str):
        raise AssertionError

    async def search():
        async with (
            environments_of([send], Config(model="", env="", tasks="")).open(Task(goal="g")) as env,
            env.copy(),
        ):
            pass

    with pytest.raises(UserError, match="`send` may change something outside"):
        asyncio.run(search())
