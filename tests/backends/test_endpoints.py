import asyncio

from endpoint import endpoint
from misstep.backends.endpoints import RemotePolicy
from misstep.config.schema import Config
from misstep.render.native import chat_prompt, tool_schema
from misstep.render.replies import verdict_token
from misstep.types.messages import USER, Message
from misstep.types.protocols import Request
from misstep.types.tools import Tool

PROMPT = chat_prompt(
    "Be brief.", [tool_schema(Tool(name="clock.read"), "compact")], [Message(USER, "Go.")], None
)


def asked(reply, model="none", on_text=None, **settings):
    with endpoint(lambda body: reply) as server:
        role = {"url": server.url, "model": "m"} | settings
        policy = RemotePolicy("planner", Config(model=model, env="", tasks="", roles={"planner": role}))
        [turn] = asyncio.run(policy.complete([Request("planner", PROMPT, 100, on_text=on_text)]))
    return turn, server.requests[0]


def test_a_large_model_gets_schemas_and_a_limit_with_room_to_reason():
    _, body = asked("Hello.")
    assert (body["max_completion_tokens"], body["tools"][0]["function"]["name"]) == (4196, "clock_read")
    assert "max_completion_tokens" not in asked("Hello.", extra_body={"max_tokens": 9})[1]


def test_a_trained_planner_gets_the_prompt_of_its_training_and_does_not_think(tiny_with_tools):
    turn, body = asked('<call>{"name": "clock.read", "arguments": {}}</call>', tiny_with_tools, trained=True)
    assert (body["messages"][0]["content"], "tools" in body) == ("Be brief.\n\nTools:\nclock.read()", False)
    assert (body["max_tokens"], body["chat_template_kwargs"]) == (100, {"enable_thinking": False})
    assert [call.name for call in turn.message.calls] == ["clock.read"]


def test_a_server_that_does_not_stream_still_answers():
    assert asked("Hello.", on_text=print)[0].text == "Hello."


def test_a_trained_endpoints_probabilities_are_read_so_that_its_reviews_can_be_weighed(tiny_with_tools):
    pieces = [b"\n", b"evidence: \xc3", b"\xa9: 1\nverdict:", b" solved", b"\nnext: finish"]
    tokens = [{"token": "?", "bytes": list(piece), "logprob": -i / 10} for i, piece in enumerate(pieces)]
    said = {"content": b"".join(pieces).decode(), "logprobs": {"content": tokens}}
    turn, body = asked(said, tiny_with_tools, trained=True)
    assert (body["logprobs"], verdict_token(turn), turn.ends[-1]) == (True, 3, len(turn.text))
    assert turn.logprobs[3] == -0.3
    assert "logprobs" not in asked("Hello.")[1]
    assert "logprobs" not in asked("Hello.", tiny_with_tools, on_text=print, trained=True)[1]
