import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

import misstep
from chats import calls, lending, result, says, user
from endpoint import endpoint
from misstep.cli.starter import MEMBERS, TITLES
from misstep.data.episode_files import read_episodes
from misstep.types.routing import Routing
from scenes import SOLVED
from served import TOOLS, ask, converse, librarian, library, scripted_roles, serving, step, until


@pytest.fixture
def client(load):
    with serving(load("serve.max_body_bytes=20000")._runtime) as own:
        yield own


def called(replies):
    return [
        [
            (call.function.name, json.loads(call.function.arguments))
            for call in r.choices[0].message.tool_calls
        ]
        for r in replies[:-1]
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_runs_the_tools_while_the_server_plans_and_repairs(client, model, stream):
    replies = converse(client, [user("Lend Dune to ben.")], tools := library(), stream=stream)
    assert called(replies) == [
        [("find_member", {"name": "ben"})],
        [("find_member", {"name": "Ben"})],
        [("lend_book", {"member": 2, "title": "Dune"})],
    ]
    assert (replies[-1].choices[0].message.content, tools.loans) == ("Lent to Ben.", {"Dune": "Ben"})
    assert sum(reply.usage.total_tokens for reply in replies) == 110 * len(model.requests) == 110 * 5


def test_the_prompts_are_those_of_the_built_in_loop(client, load, model):
    converse(client, [user("Lend Dune to ben.")], library())
    served = [request["messages"] for request in model.requests]
    model.requests.clear()
    load().solve("Lend Dune to ben.", library())
    assert served == [request["messages"] for request in model.requests]
    assert "find_member(name) -> id" in served[0][0]["content"]


def test_each_request_may_go_to_a_new_server(load, model):
    messages, tools = [user("Lend Dune to ben.")], library()
    for _ in range(4):
        with serving(load()._runtime) as client:
            reply = step(client, messages, tools)
    assert (reply.misstep["status"], tools.loans) == ("completed", {"Dune": "Ben"})
    ids = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    assert (len(ids), max(map(len, ids)), messages[-1]["content"]) == (3, 38, "Lent to Ben.")


def test_it_goes_on_from_another_models_calls_and_repeats_no_change(client, model):
    tools = library()
    tools.lend_book(2, "Dune")
    replies = converse(
        client, [*lending()[:3], calls(("x", "ping", {})), result("x", "ok"), *lending()[3:5]], tools
    )
    assert "lend_book" not in str(called(replies))
    assert replies[-1].misstep["status"] == "completed"


@pytest.mark.parametrize(("parallel", "sizes"), [(True, [2, 1]), (False, [1, 1, 1])])
def test_independent_reads_come_together(finished_run, parallel, sizes):
    plan = '1. find_member("Ana")\n2. find_member("Ben")\n3. lend_book($2.id, "Dune")'
    with (
        endpoint(lambda body: plan if "Tools:" in body["messages"][0]["content"] else SOLVED) as model,
        serving(misstep.load(finished_run, *scripted_roles(model))._runtime) as client,
    ):
        replies = converse(client, [user("go")], tools := library(), parallel_tool_calls=parallel)
    assert ([len(own) for own in called(replies)], tools.loans) == (sizes, {"Dune": "Ben"})


@pytest.mark.parametrize("strategy", ["react", "rewoo", "plan_solve"])
def test_other_strategies_pause_and_go_on_too(finished_run, strategy):
    def reply(body):
        system, said = (message["content"] for message in body["messages"])
        if "Tools:" not in system or "2. lend" in said:
            return 'answer("lent")'
        return '2. lend_book($1.id, "Dune")' if "1. find" in said else librarian(body).rpartition("\n")[0]

    with endpoint(reply) as model:
        pair = misstep.load(finished_run, *scripted_roles(model), f"strategy={strategy}")
        with serving(pair._runtime) as client:
            last = converse(client, [user("Lend Dune to Ben.")], tools := library())[-1]
    assert tools.loans == {"Dune": "Ben"}
    assert last.choices[0].message.content == ("Done." if strategy == "plan_solve" else "lent")


def test_the_large_model_takes_over_in_the_middle_of_a_conversation(load):
    with (
        endpoint(lambda body: '1. find_member("Ana")\n2. lend_book($1.id, "Dune")') as large,
        serving(load(*large.role("large_planner"))._runtime) as client,
    ):
        last = converse(client, [user("Lend Dune to nobody.")], tools := library())[-1]
    assert (last.misstep["status"], tools.loans, len(large.requests)) == ("completed", {"Dune": "Ana"}, 1)


def test_a_goal_that_is_handed_over_before_any_call_stays_with_the_large_model(load, model):
    with endpoint(lambda body: '1. find_member("Ana")\n2. lend_book($1.id, "Dune")') as large:
        runtime = load(*large.role("large_planner"))._runtime
        runtime.manifest.routing = Routing(plan_threshold=1.01)
        with serving(runtime) as client:
            replies = converse(client, [user("Lend Dune to Ben.")], tools := library())
    assert (tools.loans, len(model.requests), len(large.requests)) == ({"Dune": "Ana"}, 1, 1)
    assert sum(reply.usage.total_tokens for reply in replies) == 110 * 2


def test_earlier_turns_may_be_another_models_work(client, model):
    converse(client, [*lending("Ana", "Emma", 1), user("Lend Dune to Ben.")], tools := library())
    assert tools.loans == {"Dune": "Ben"}
    assert "earlier: Lend Emma to Ana." in model.requests[0]["messages"][1]["content"]


def test_a_streamed_call_with_no_arguments_has_an_empty_object(finished_run):
    with (
        endpoint(lambda body: "1. ping()") as model,
        serving(misstep.load(finished_run, *scripted_roles(model))._runtime) as client,
    ):
        reply = ask(client, [user("go")], True, [{"type": "function", "function": {"name": "ping"}}])
    assert reply.choices[0].message.tool_calls[0].function.arguments == "{}"


def test_conversations_at_once_are_never_mixed_up(client):
    def lend(loan):
        converse(client, [user(f"Lend {loan[0]} to {loan[1].lower()}.")], tools := library())
        return tools.loans

    loans = [(title, name) for title in TITLES[:2] for name in MEMBERS]
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(lend, loans)) == [dict([loan]) for loan in loans]


def test_bad_requests_get_openais_errors_and_the_server_stays_up(client):
    step(client, begun := [user("Lend Dune to Ben.")], library())
    goal, made, _ = begun
    cut = "call_misstep1_00000000eNqrVkpLzcnJBwA"
    for status, words, changes in [
        (404, "Choose from misstep", {"model": "gpt"}),
        (400, "`messages`", {"messages": []}),
        (400, "`n`", {"n": 2}),
        (400, "`tools[0]`", {"tools": [{"type": "function"}]}),
        (400, "role", {"messages": [{"role": "robot"}]}),
        (400, "never made", {"messages": [*begun, result("call_9", "ok")]}),
        (400, "has no result", {"messages": [goal, made]}),
        (400, "cut or changed", {"messages": [goal, calls((cut, "f", {})), result(cut, "1")]}),
        (400, "assistant's own", {"messages": [goal, says("Well,")]}),
        (
            400,
            "`image_url`",
            {"messages": [user([{"type": "text", "text": "This."}, {"type": "image_url"}])]},
        ),
        (400, "`logprobs` is not supported", {"logprobs": True}),
        (400, "`tools[0]` is not supported", {"tools": [{"type": "custom"}]}),
        (400, "not in `tools`", {"tool_choice": {"type": "function", "function": {"name": "fly"}}}),
        (400, "`tool_choice`", {"tool_choice": "always"}),
        (
            400,
            "no valid schema",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
        ),
        (413, "over 20,000 bytes", {"messages": [user("x" * 30_000)]}),
    ]:
        with pytest.raises(openai.APIStatusError) as caught:
            client.chat.completions.create(
                **{"model": "misstep", "messages": [goal], "tools": TOOLS} | changes
            )
        assert (caught.value.status_code, words in caught.value.body["message"]) == (status, True), words
    for body in (b"{", b"[" * 9000, b"\xff", b"3"):
        assert httpx2.post(f"{client.base_url}chat/completions", content=body).status_code == 400
    assert ask(client, begun).choices[0].message.tool_calls[0].function.name == "lend_book"


def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_place(finished_run):
    release = threading.Event()
    with endpoint(lambda body: release.wait(60) and "1. answer(1)") as model:
        pair = misstep.load(finished_run, *scripted_roles(model), "serve.max_queue=1")
        with serving(pair._runtime) as client:
            port, metrics = client.base_url.port, lambda: httpx2.get(client.base_url.join("/metrics")).text

            leaver = http.client.HTTPConnection("127.0.0.1", port)
            leaver.request(
                "POST", "/v1/chat/completions", json.dumps({"model": "misstep", "messages": [user("go")]})
            )
            until(lambda: model.requests)
            with pytest.raises(openai.RateLimitError):
                ask(client, [user("go")])
            leaver.close()
            until(lambda: "misstep_running 0.0" in metrics())
            release.set()
            assert 'route="/v1/chat/completions",status="499"} 1.0' in metrics()
    assert len(model.requests) == 1


def test_a_key_guards_all_but_health_and_without_one_browsers_are_kept_out(load, client):
    with serving(load()._runtime, key="s3cret") as guarded:
        assert [own.id for own in guarded.models.list()] == ["misstep"]
        codes = [
            httpx2.get(guarded.base_url.join(p)).status_code for p in ("/health", "/metrics", "/v1/models")
        ]
    assert codes == [200, 401, 401]
    for headers in ({"Origin": "http://page.test"}, {"Host": "page.test"}):
        assert httpx2.get(client.base_url.join("models"), headers=headers).status_code == 403


def test_any_other_address_than_loopback_needs_a_key(cli, tmp_path, finished_run):
    # The port does not exist, so nothing would listen even if the guard failed.
    error = cli("serve", finished_run, "--host", "0.0.0.0", "--port", "70000")["error"]
    assert "needs an API key" in error


def test_each_role_is_a_model_of_its_own(finished_run):
    turn = next(read_episodes(finished_run / "episodes/eval-trained.jsonl")).turns[1]
    with serving(misstep.load(finished_run, "runtime.dtype=float32")._runtime) as client:
        assert [own.id for own in client.models.list()] == ["misstep", "planner", "critic"]
        said = client.chat.completions.create(model="critic", messages=turn.prompt)
        assert (said.choices[0].message.content, said.usage.prompt_tokens) == (turn.text, turn.prompt_tokens)
        assert "verdict" in client.chat.completions.create(model="critic", messages=lending()).misstep
        with pytest.raises(openai.BadRequestError, match="do not fit"):
            client.chat.completions.create(model="planner", messages=turn.prompt, max_tokens=10**6)
