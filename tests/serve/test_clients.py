import re

import agents
import pytest
from pydantic import BaseModel

from chats import write_log
from clients import CLIENTS, functions_of, with_agents_sdk, with_pydantic_ai
from misstep.data.episode_files import read_episodes
from scenes import ROOT, SOLVED
from served import library, serving
from talk import FAILED, call

SLIP, FIND = call("find_member", name="ben"), call("find_member", "One moment.", name="Ben")
LEND = call("lend_book", member=2, title="Dune")
pytestmark = pytest.mark.slow


class Loan(BaseModel):
    title: str
    days: int


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("drive", CLIENTS)
def test_each_client_finishes_a_conversation_and_its_own_log_imports(runtime, cli, tmp_path, drive, stream):
    served = runtime("For whom?", SLIP, FIND, LEND, "Ben has it.", reviews=(FAILED, SOLVED))
    with serving(served) as client:
        replies, log = drive(client, tools := library(), ["Lend Dune.", "Ben."], stream)
    assert (replies, tools.loans) == (["For whom?", "Ben has it."], {"Dune": "Ben"})
    assert "Review of your work" in str(served.policies["planner"].prompts[-1])

    said = cli("import", write_log(tmp_path / "log.jsonl", log), "--out", tmp_path / "out.jsonl")
    question, work = read_episodes(tmp_path / "out.jsonl")
    assert (question.reply, work.task.goal, work.reply, said["not_understood"]) == (
        "For whom?",
        "Ben.",
        "Ben has it.",
        {},
    )
    assert [(step.tool, step.ok) for step in work.steps] == [
        ("find_member", False),
        ("find_member", True),
        ("lend_book", True),
    ]
    assert work.steps[1].result == {"id": 2}


@pytest.mark.parametrize("drive", CLIENTS)
def test_each_client_finishes_a_plan(load, drive):
    with serving(load()._runtime) as client:
        replies, _ = drive(client, tools := library(), ["Lend Dune to ben."], False)
    assert (replies, tools.loans) == (["Lent to Ben."], {"Dune": "Ben"})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("drive", [with_agents_sdk, with_pydantic_ai])
def test_an_output_type_is_filled_in_after_the_work_which_is_done_once(runtime, drive, stream):
    served = runtime(LEND, "Ben has it.", '{"title": "Dune", "days": 14}', LEND)
    with serving(served) as client:
        replies, log = drive(client, library(), ["Lend Dune to Ben."], stream, output_type=Loan)
    assert (replies, str(log).count("'lend_book'") <= 2) == ([Loan(title="Dune", days=14)], True)
    assert len(served.policies["planner"].prompts) == 3


@pytest.mark.parametrize("drive", [with_agents_sdk, with_pydantic_ai])
def test_a_failure_is_a_refusal_and_no_output(runtime, drive):
    served = runtime(LEND, "Lent.", reviews=[FAILED.replace("replan", "give_up")])
    with serving(served) as client, pytest.raises(Exception, match="Cannot complete"):
        drive(client, library(), ["Lend Dune to Ben."], False, output_type=Loan)
    assert len(served.policies["planner"].prompts) == 2


@pytest.mark.parametrize("number", range(4))
def test_the_guides_example_for_each_framework_runs(runtime, capsys, number):
    section = (ROOT / "docs/guide.md").read_text().partition("## Your framework")[2]
    code = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[number]
    agents.set_tracing_disabled(True)
    with serving(runtime(FIND, LEND, "Ben has it.")) as client:
        exec(code.replace(":8000", f":{client.base_url.port}"), {"tools": functions_of(tools := library())})
    assert (capsys.readouterr().out, tools.loans) == ("Ben has it.\n", {"Dune": "Ben"})
