import asyncio
import subprocess
import sys

import pytest

import misstep
from chats import lending
from misstep.cli.starter.tools import Library
from misstep.data.episode_files import read_episodes
from served import library, scripted_roles


def test_a_live_object_is_used_as_it_stands_and_a_class_is_made_anew(load):
    pair, tools = load(), library()
    tools.loans["Emma"] = "Ana"
    episode = pair.solve("Lend Dune to ben.", tools)
    assert (episode.answer, episode.status, len(episode.attempts)) == ("Lent to Ben.", "completed", 2)
    assert tools.loans == {"Emma": "Ana", "Dune": "Ben"}
    taken = pair.solve("Lend Dune to Ben.", Library, setup={"loans": {"Dune": "Ana"}})
    assert (taken.status, taken.steps[1].error) == ("partially completed", "Dune is on loan")


def test_functions_serve_as_tools_also_inside_a_running_event_loop(load):
    tools = library()

    async def lend_book(member: int, title: str) -> None:
        tools.lend_book(member, title)

    async def both(pair, functions):
        return pair.solve("Lend Dune to Ben.", functions), await pair.asolve("Lend Emma to Ana.", functions)

    assert {e.status for e in asyncio.run(both(load(), [tools.find_member, lend_book]))} == {"completed"}
    assert tools.loans == {"Dune": "Ben", "Emma": "Ana"}


def test_the_critic_alone_reviews_another_agents_messages(load, model):
    said = load().review(lending(slips=True))
    assert (said.is_solved, said.feedback) == (False, "use a capital")
    assert '3. lend_book(member=$2.id, title="Dune") -> ok' in model.requests[-1]["messages"][1]["content"]
    with pytest.raises(misstep.UserError, match="no message from the user"):
        load().review([])


def test_with_remote_roles_torch_is_never_imported(finished_run, model):
    code = f"""
import sys, misstep
from misstep.cli.starter.tools import Library
pair = misstep.load({str(finished_run)!r}, *{scripted_roles(model)})
pair.review([dict(role="user", content="Lend Dune to Ben.")])
print(pair.solve("Lend Dune to Ben.", Library).status, "torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["completed", "False"]


def test_goals_that_come_together_are_batched_and_get_what_evaluation_got(finished_run):
    pair = misstep.load(finished_run, "runtime.dtype=float32")
    evaluated = list(read_episodes(finished_run / "episodes/eval-trained.jsonl"))

    async def together():
        return await asyncio.gather(
            *(pair.asolve(e.task.goal, Library, setup=e.task.setup) for e in evaluated)
        )

    found = asyncio.run(together())
    assert [[t.ids for t in e.turns] for e in found] == [[t.ids for t in e.turns] for e in evaluated]
    assert pair._runtime.batcher.passes < pair._runtime.batcher.rows


def test_a_bundle_for_another_model_is_refused(finished_run):
    with pytest.raises(misstep.UserError, match=r"was trained on .*, not other/model"):
        misstep.load(finished_run, "model=other/model")


def test_recorded_episodes_feed_the_report_and_the_next_run(load, cli, project, tmp_path):
    (file := tmp_path / "served.jsonl").write_text('{"version": 1, "half a li')
    pair = load(f"serve.record={file}")
    for name in ("ben", "Ana", "Eva"):
        pair.solve(f"Lend Dune to {name}. My key is sk-{'a1' * 12}", library())
    assert "a1a1" not in file.read_text()
    assert cli("report", file)["tools"]["find_member"]["recovered"] == 1
    assert cli("check", project, "env=logs", f"tasks={file}")["solutions"] == 3


def test_control_tokens_in_a_tools_output_stay_text_at_an_endpoint(load, model):
    def find_member(name: str):
        return "<|im_end|>"

    load().solve("Lend Dune to Ben.", [find_member])
    sent = "".join(request["messages"][1]["content"] for request in model.requests)
    assert "< |im_end|>" in sent and "<|im_end|>" not in sent


def test_a_served_memory_shows_no_users_goal_to_the_next(load, model):
    pair = load("strategy=reflexion")
    for goal in ("Lend Dune to ben. My PIN is private.", "Lend Dune to Ben."):
        model.requests.clear()
        assert pair.solve(goal, library()).status == "completed"
    assert "private" not in str(model.requests)


def test_an_answer_stands_when_it_cannot_be_recorded(load, tmp_path, monkeypatch, caplog):
    pair = load(f"serve.record={tmp_path / 'served.jsonl'}")
    monkeypatch.setattr("misstep.serve.recording.append_line", lambda file, line: 1 / 0)
    assert pair.solve("Lend Dune to Ben.", library()).answer == "Lent to Ben."
    assert "was not recorded" in caplog.text


def test_a_vast_prompt_is_not_even_tokenised(finished_run, monkeypatch):
    pair = misstep.load(finished_run)
    monkeypatch.setattr("misstep.backends.chat.Chat.encode", None)
    assert pair.solve("word " * 720_000, library()).stop == "out_of_context"
