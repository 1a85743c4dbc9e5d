"""What the first release stored still opens. That release's own code, from git, writes it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import misstep
import scenes
from chats import lending
from runs import weights
from served import library, serving, step

pytestmark = pytest.mark.slow
RELEASE = "1464c77"
GOAL = "Lend Dune to Ben."
SETTINGS = ["train.max_steps=2", "train.save_steps=1"]
# With these, both releases take the second step by the same rules, so its weights show that nothing was lost.
SETTINGS += ["train.credit=outcome", "train.critic_steps=2", "train.failure_lessons=0"]
PROGRAM = f"""
import json, shutil, misstep
from misstep.cli.main import main
from misstep.cli.starter.tools import Library
from misstep.core.episode import Episode, Turn
from misstep.serve.call_ids import Said, new_ids

assert main(["train", "config.yaml", "output_dir=run", *{SETTINGS}]) == 0
assert main(["import", "log.jsonl", "--out", "imported.jsonl"]) == 0
episode = misstep.load("run", "runtime.dtype=float32").solve({GOAL!r}, Library)
plan = '1. find_member("Ben")\\n2. lend_book($1.id, "Dune")'
[call_id] = new_ids(Said(turns=[Turn(role="planner", text=plan, prompt_tokens=1)]), 1)
turns = [[turn.prompt, turn.ids] for turn in episode.turns]
json.dump({{"turns": turns, "call_id": call_id}}, open("solved.json", "w"))
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory, tiny_with_tools):
    """A project on a model whose template has tools, so that `format: auto` would now choose otherwise."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=scenes.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the release is not in this checkout's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    scenes.write_project(folder, tiny_with_tools)
    (folder / "log.jsonl").write_text(json.dumps({"messages": lending() + lending("Ana", "Emma", 1)}))
    environment = os.environ | {"PYTHONPATH": str(folder / "src")}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder, env=environment, check=True)
    assert json.loads((folder / "run/run.json").read_text())["version"] == 1
    return folder


@pytest.fixture
def run(old, tmp_path):
    return shutil.copytree(old / "run", tmp_path / "run")


def test_its_bundle_reads_the_same_prompts_and_gives_the_same_answers(old):
    episode = misstep.load(old / "run", "runtime.dtype=float32").solve(GOAL, library(), system="New.")
    assert [[t.prompt, t.ids] for t in episode.turns] == json.loads((old / "solved.json").read_text())[
        "turns"
    ]


def test_a_conversation_that_it_began_is_served_to_its_next_call(old):
    call_id = json.loads((old / "solved.json").read_text())["call_id"]
    function = {"name": "find_member", "arguments": '{"name": "Ben"}'}
    messages = [
        {"role": "user", "content": GOAL},
        {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call_id, "content": '{"id": 2}'},
    ]
    with serving(misstep.load(old / "run")._runtime) as client:
        step(client, messages, tools := library())
    assert tools.loans == {"Dune": "Ben"}


def test_its_run_is_reported_scored_evaluated_and_exported(cli, old, run, tmp_path):
    def turns(folder):
        return [
            [t.ids for t in e.turns] for e in misstep.read_episodes(folder / "episodes/eval-trained.jsonl")
        ]

    for command in (["report", run], ["score", run / "episodes/step-1.jsonl"], ["eval", run]):
        assert "error" not in cli(*command)
    assert turns(run) == turns(old / "run")
    assert "error" not in cli("export", run, tmp_path / "export")
    assert misstep.load(tmp_path / "export").solve(GOAL, library()).format == "plan-v1"


def test_its_run_resumes_to_the_weights_that_it_would_have_reached(cli, old, run):
    shutil.rmtree(run / "checkpoint-2")
    assert "error" not in cli("train", old / "config.yaml", *SETTINGS, f"output_dir={run}", "--resume")
    torch.testing.assert_close(weights(run / "checkpoint-2"), weights(old / "run/checkpoint-2"))


def test_its_imported_episodes_open_whole(old):
    stored = json.loads((old / "imported.jsonl").read_text().splitlines()[1])
    _, episode = misstep.read_episodes(old / "imported.jsonl")
    assert [step.model_dump(mode="json") for step in episode.steps] == stored["steps"]
    assert [step.model_dump(mode="json") for step in episode.earlier[0].steps] == stored["earlier"][0][
        "steps"
    ]
    assert [message.result for message in episode.context if message.role == "tool"] == [{"id": 2}, "ok"]
    assert (episode.reply, episode.score) == (stored["origin"]["reply"], 1.0)
