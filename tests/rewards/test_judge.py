import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from misstep.core.errors import UserError
from misstep.eval.second_opinion import second_opinion
from scenes import FORGETFUL, RIGHT, ROOT, SOLVED, failed, play, shop, shop_task


def fair(prompt):
    if "The first log" in prompt:
        return f"verdict: {'first' if 'ship(' in prompt.partition('The second log')[0] else 'second'}"
    return f"The verdict: failed or not? **Verdict:** {'solved' if 'ship(' in prompt else 'failed'}"


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"]))
            status = server.statuses.pop(0) if server.statuses else 200
            reply = {"error": {"message": f"refused {self.headers['Authorization']}"}}
            if status == 200:
                message = {"role": "assistant", "content": server.reply(body["messages"][-1]["content"])}
                reply = {
                    "choices": [{"message": message}],
                    "usage": {"prompt_tokens": 70, "completion_tokens": 5},
                }
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen, server.statuses, server.reply = [], [], fair
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def judge(server, tmp_path):
    return [
        f"judge.url=http://127.0.0.1:{server.server_port}/v1",
        "judge.model=m",
        f"judge.cache={tmp_path}/cache",
    ]


def test_the_judge_grades_a_task_with_no_checker_and_its_answers_are_cached(server, judge, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant for another host")
    texts = (FORGETFUL, failed(), '4. ship($1, "Rome")', SOLVED)
    server.statuses = [429, 500]
    episode = play(shop(*judge, "checker=null"), shop_task(), *texts)
    assert [attempt.rewards["planner"]["success"].score for attempt in episode.attempts] == [0, 1]
    assert (episode.success, episode.judged, episode.cost.prompt_tokens) == (True, True, 140)
    assert set(server.seen) == {("/v1/chat/completions", "Bearer none")}
    server.seen.clear()
    assert play(shop(*judge, "checker=null"), shop_task(), *texts) == episode
    assert not server.seen


def test_the_judge_is_not_asked_where_there_is_a_checker(server, judge):
    assert not play(shop(*judge), shop_task(), RIGHT.replace("mug", "hat")).success
    assert not server.seen


def test_an_episode_with_no_verdict_is_left_out_and_the_reply_is_not_kept(server, judge):
    runner, server.reply = shop(*judge, "checker=null"), lambda _: "hard to say"
    episode = play(runner, shop_task(), RIGHT)
    assert (episode.success, "no verdict" in episode.excluded) == (None, True)
    server.reply = fair
    assert play(runner, shop_task(), RIGHT).success


def test_reflection_is_compared_in_both_orders_and_the_judge_with_the_checker(server, judge, tmp_path):
    runner = shop(*judge)
    episodes = [
        play(runner, shop_task(), FORGETFUL, failed(), '4. ship($1, "Rome")', SOLVED),
        play(runner, shop_task(), RIGHT.replace("mug", "hat"), SOLVED),
    ]
    found = second_opinion(runner.judge, episodes)
    assert (found["agreement"], found["n"], found["prefers"]["reflection"]) == (0.5, 2, 1)
    server.reply = lambda _: "verdict: first"
    biased = second_opinion(shop(*judge, f"judge.cache={tmp_path}/other").judge, episodes)
    assert (biased["prefers"]["reflection"], biased["prefers"]["order"], biased["unanswered"]) == (0, 1, 2)


def test_a_judge_that_refuses_stops_the_run_before_training_without_showing_the_key(
    cli, server, judge, monkeypatch
):
    command = ["check", ROOT / "configs/quickstart.yaml", *judge, "judge.api_key_env=JUDGE_KEY"]
    assert "not set" in cli(*command)["error"]
    monkeypatch.setenv("JUDGE_KEY", "sk-secret")
    server.statuses = [401]
    error = cli(*command)["error"]
    assert server.seen[0][1] == "Bearer sk-secret"
    assert "Check `judge.url`" in error
    assert "sk-secret" not in error


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("judge.api_key_env=sk-secret", "not the key itself"),
        ("judge.url=http://me:sk-secret@localhost/v1", "no password"),
        ("judge.modle=x", "Did you mean `model`"),
    ],
)
def test_bad_judge_settings_name_the_fix(judge, override, message):
    with pytest.raises(UserError, match=message) as error:
        shop(*judge, override)
    assert "sk-secret" not in str(error.value)
