import json

import pytest

from misstep.config.reader import read_config
from misstep.rollouts.runner import RolloutRunner
from scenes import ROOT, SOLVED, play

pytestmark = pytest.mark.slow

CODING = ROOT / "configs/coding.yaml"


def test_the_help_desk_checks_and_is_graded_on_its_database(cli):
    found = cli("check", ROOT / "configs/helpdesk.yaml")
    assert (found["tools"], found["tasks"], found["solutions"], found["warnings"]) == (7, 160, 160, [])
    runner = RolloutRunner(read_config(ROOT / "configs/helpdesk.yaml"))
    task = next(task for task in runner.splits.train if '"urgent"' in task.solution[-1])
    assert not play(runner, task, "\n".join(task.solution).replace("urgent", "low")).success


def test_model_written_code_runs_only_when_the_config_allows_it(cli):
    assert "`allow_code: true`" in cli("check", CODING)["error"]
    assert cli("check", CODING, "allow_code=true")["solutions"] == 64


@pytest.mark.parametrize(
    ("code", "seen"),
    [
        ("def f(x): return None", "f(-3) gave None, not"),
        ("def f(x) return", "SyntaxError"),
        ("while True: pass", "still running"),
        ("x = bytearray(2**30)", "MemoryError"),
        ("import os; os._exit(0)", "ended the process"),
    ],
)
def test_the_critic_reads_why_the_tests_failed(code, seen):
    runner = RolloutRunner(read_config(CODING, ["allow_code=true"]))
    episode = play(runner, runner.splits.train[0], f"submit({json.dumps(code)})", SOLVED)
    assert not episode.success and seen in episode.turns[1].prompt[-1]["content"]
