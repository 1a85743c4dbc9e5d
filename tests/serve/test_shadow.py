import json
import socket
import threading
from contextlib import contextmanager

import openai
import pytest

from chats import user
from clients import with_anthropic, with_chat, with_responses
from endpoint import endpoint
from misstep.data.episode_files import read_episodes
from misstep.data.logs.tasks import logged_tasks
from misstep.serve.shadow import Shadow
from misstep.types.settings import Format
from served import ask, library, serving
from talk import FAILED, call

FIND, LEND = call("find_member", "One moment.", name="Ben"), call("lend_book", member=2, title="Dune")
GOAL = "Lend Dune to Ben. <script>\x1b[2J"


@pytest.fixture
def shadowing(runtime, tmp_path):
    @contextmanager
    def made(url, *replies, change=id):
        pair = runtime(
            *replies,
            reviews=[FAILED.replace("replan", "escalate")],
            overrides=[f"serve.record={tmp_path / 'seen.jsonl'}"],
        )
        change(pair)
        with serving(pair, shadow=Shadow(pair, str(url))) as client:
            yield client

    return made


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("drive", [with_chat, with_responses, with_anthropic])
def test_the_present_model_answers_and_the_record_says_where_the_pair_agrees(
    runtime, shadowing, cli, tmp_path, drive, stream
):
    other = call("lend_book", member=1, title="Dune")
    with (
        serving(runtime(FIND, LEND, "Lent.")) as present,
        shadowing(present.base_url, FIND, other, "Done.") as client,
    ):
        replies, _ = drive(client, tools := library(), [GOAL], stream)
    assert (replies, tools.loans) == (["Lent."], {"Dune": "Ben"})
    [episode] = read_episodes(record := tmp_path / "seen.jsonl")
    assert [each.agrees for each in episode.origin.comparisons] == [True, False, False]
    assert episode.origin.comparisons[1].proposed == 'lend_book(member=1, title="Dune")'
    assert (episode.cost.prompt_tokens, episode.origin.is_estimated) == (4, False)

    shown = cli("report", record, "agent.input_price=1000000")["shadow"]
    assert (shown["requests"], shown["doubted"], shown["most_doubted"][0]["advice"]) == (3, 1, "search")
    assert [row["money_saved"] for row in shown["thresholds"]] == [4, 2, 2, 2, 0, 0, 0]
    assert "Ben. <script>" not in (tmp_path / "seen.report.html").read_text()
    assert len(logged_tasks([str(record)], 12, [], Format.NATIVE)[0].solution) == 2


def test_a_reply_waits_for_no_model_and_meets_no_failure_of_the_pairs(shadowing, tmp_path):
    release = threading.Event()

    async def stuck(requests):
        release.wait(30)
        raise RuntimeError("broken")

    key, given = "sk-" + "a1" * 12, {"model": "big", "seed": 7, "n": 1, "logprobs": True}
    with (
        endpoint(
            lambda body: (418, {"X-Why": "tea"}) if body["messages"][0]["content"] == "tea" else "Yes."
        ) as present,
        shadowing(
            present.url, "", change=lambda pair: setattr(pair.policies["planner"], "complete", stuck)
        ) as client,
    ):
        client.api_key = key
        reply = client.chat.completions.create(messages=[user(f"Use {key}"), user("Go.")], **given)
        with pytest.raises(openai.APIStatusError) as refused:
            ask(client, [user("tea"), user("Go.")])
        release.set()
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == ("Yes.", 100)
    assert present.requests[0].items() >= (given | {"key": f"Bearer {key}"}).items()
    assert (refused.value.status_code, refused.value.response.headers["x-why"]) == (418, "tea")
    [line] = (tmp_path / "seen.jsonl").read_text().splitlines()
    assert key not in line and json.loads(line)["origin"]["reply"] == "Yes."


def test_a_turn_that_is_left_open_is_recorded_at_the_end(runtime, shadowing, tmp_path):
    with serving(runtime(FIND)) as present, shadowing(present.base_url, FIND) as client:
        ask(client, [user(GOAL)])
    [episode] = read_episodes(tmp_path / "seen.jsonl")
    assert (episode.steps[0].status, episode.origin.comparisons[0].agrees) == ("unknown", True)


def test_a_model_that_is_down_and_a_url_that_is_none_are_named(shadowing, cli, finished_run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with (
            shadowing(f"http://127.0.0.1:{closed.getsockname()[1]}", "") as client,
            pytest.raises(openai.InternalServerError, match="--shadow"),
        ):
            ask(client, [user("Go.")])
    assert "not a URL" in cli("serve", finished_run, "--shadow", "my-model")["error"]
