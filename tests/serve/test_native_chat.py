import json

import pytest

from chats import user
from endpoint import endpoint
from misstep.types.routing import Routing
from misstep.types.settings import Format
from scenes import SOLVED
from served import converse, library, serving, step
from talk import FAILED, Talker, call, spoken

FIND, LEND = call("find_member", "One moment.", name="Ben"), call("lend_book", member=2, title="Dune")


@pytest.mark.parametrize("stream", [False, True])
def test_a_served_agent_asks_for_a_missing_argument_and_then_answers_in_words(runtime, stream):
    served, tools = runtime("For whom?", FIND, LEND, "Ben has Dune now."), library()
    messages = [{"role": "system", "content": "From the request."}, user("Lend Dune.")]
    with serving(served) as client:
        [question] = converse(client, messages, tools, stream=stream)
        messages.append(user("Ben."))
        replies = converse(client, messages, tools, stream=stream)
    assert question.choices[0].message.content == "For whom?"
    assert [reply.choices[0].message.content or None for reply in replies] == [
        "One moment.",
        None,
        "Ben has Dune now.",
    ]
    assert tools.loans == {"Dune": "Ben"}
    prompts = served.policies["planner"].prompts
    assert (len(prompts), prompts[-1][0]["content"]) == (4, "From the request.")
    assert [text for _, text in spoken(prompts[-1])] == [
        "Lend Dune.",
        "For whom?",
        "Ben.",
        "One moment.",
        '{"id": 2}',
        "",
        "ok",
    ]


def test_a_reply_that_the_critic_refuses_never_reaches_the_client(runtime):
    served = runtime("Lent.", LEND, "Lent to Ben.", reviews=(FAILED, SOLVED))
    with serving(served) as client:
        replies = converse(client, [user("Lend Dune to Ben.")], library())
    assert [reply.choices[0].message.content for reply in replies] == [None, "Lent to Ben."]
    assert served.policies["planner"].prompts[0][0]["content"] == "From the bundle."


def test_every_earlier_turn_is_kept_except_by_a_bundle_in_the_first_format(runtime):
    turns = [m for n in range(6) for m in (user(f"turn {n}"), {"role": "assistant", "content": f"reply {n}"})]
    served = runtime("Hello.")
    for form in (Format.NATIVE, Format.PLAN, Format.PLAN_V1):
        served.config.format = form
        with serving(served) as client:
            converse(client, [*turns, user("And now?")], library())
    native, plan, first = (json.dumps(served.policies["planner"].prompts[place]) for place in range(3))
    assert all("turn 0" in prompt and "reply 5" in prompt for prompt in (native, plan))
    assert ("turn 2" in first, "turn 3" in first, "reply" in first, "bundle" in first) == (
        False,
        True,
        False,
        False,
    )


def test_the_graph_and_a_review_read_the_native_conversation(runtime, load):
    pair = load()
    pair._runtime = served = runtime(FIND, "Found.", LEND, "Lent.", reviews=(FAILED, SOLVED))
    state = pair.graph(tools := library()).compile().invoke({"goal": "Lend Dune to Ben."})
    assert (state["answer"], state["iteration"], tools.loans) == ("Lent.", 2, {"Dune": "Ben"})
    pair.review([user("Who has Dune?"), {"role": "assistant", "content": "Nobody."}])
    assert '1. answer(value="Nobody.")' in served.policies["critic"].prompts[-1][1]["content"]


def test_an_endpoint_is_asked_with_tools_under_names_that_it_accepts(load):
    def planner(body):
        if body["messages"][-1]["role"] == "tool":
            return "It is 12."
        name = body["tools"][0]["function"]["name"]
        return {
            "tool_calls": [{"id": "x", "type": "function", "function": {"name": name, "arguments": "{}"}}]
        }

    class Clock:
        def list_tools(self):
            return [{"name": "clock.read"}]

        def call_tool(self, name, arguments):
            return {"clock.read": 12}[name]

    with endpoint(planner) as server:
        pair = load("format=native", "strategy=react", *server.role("planner", trained="false"))
        episode = pair.solve([{"role": "system", "content": "Be brief."}, user("The time?")], Clock())
    assert (episode.steps[0].result, episode.reply) == (12, "It is 12.")
    system, _, asked, answered = server.requests[-1]["messages"]
    assert system == {"role": "system", "content": "Be brief."}
    assert asked["tool_calls"][0]["function"] == {"name": "clock_read", "arguments": "{}"}
    assert answered == {"role": "tool", "content": "12", "tool_call_id": asked["tool_calls"][0]["id"]}


def test_a_new_server_goes_on_from_the_conversation_without_asking_the_planner_again(runtime):
    messages, tools = [user("Lend Dune to Ben.")], library()
    for reply in (call("find_member", name="ben"), FIND, LEND, "Lent."):
        with serving(served := runtime(reply, reviews=[SOLVED if reply == "Lent." else FAILED])) as client:
            last = step(client, messages, tools)
        assert len(served.policies["planner"].prompts) == 1
        assert len(served.policies["critic"].prompts) == (reply in (FIND, "Lent."))
    assert (last.choices[0].message.content, tools.loans) == ("Lent.", {"Dune": "Ben"})


def test_an_agent_that_goes_round_on_ever_new_servers_is_stopped(runtime):
    served, messages = runtime(FIND), [user("Lend Dune to Ben.")]
    with serving(served) as client:
        while (reply := step(client, messages, library())).choices[0].message.tool_calls:
            served.recent.clear()
            assert len(messages) < 100
    assert reply.misstep["stop"] == "out_of_budget"


def test_a_change_that_the_critic_holds_never_reaches_the_client(runtime):
    wrong = call("lend_book", member=1, title="Dune")
    served, tools = runtime(wrong, LEND, "Lent.", reviews=("hold", FAILED, "run", SOLVED)), library()
    served.config.agent.review = "before"
    with serving(served) as client:
        replies = converse(client, [user("Lend Dune to Ben.")], tools)
    assert (tools.loans, len(replies), len(served.policies["critic"].prompts)) == ({"Dune": "Ben"}, 2, 4)


def test_a_doubted_change_never_reaches_the_client_and_the_large_model_goes_on_across_requests(runtime):
    served, tools = runtime(FIND, call("lend_book", member=2, title="Emma")), library()
    served.policies["large_planner"] = large = Talker(
        LEND, call("reserve_book", member=2, title="Emma"), "Done."
    )
    served.manifest.routing = Routing(change_threshold=0.7)
    with serving(served) as client:
        replies = converse(client, [user("Lend Dune to Ben, and keep Emma for him.")], tools)
    assert (tools.loans, tools.holds, replies[-1].choices[0].message.content) == (
        {"Dune": "Ben"},
        {"Emma": "Ben"},
        "Done.",
    )
    assert (len(large.prompts), spoken(large.prompts[0])[-1]) == (3, ("tool", '{"id": 2}'))
