"""What a request may ask for beside its messages."""

import asyncio
import json
import threading

import anthropic
import httpx2
import openai
import pytest

import misstep
from chats import user
from clients import anthropic_at
from misstep.serve.client_tools import Offer
from misstep.types.tools import Tool
from served import TOOLS, ask, serving
from talk import Talker, call

GO = [user("Lend Dune to Ben.")]
FIND = call("find_member", name="Ben")
REACT = {"reviews": (), "overrides": ["strategy=react"]}


def offered(served):
    return [tool["function"]["name"] for tool in served.policies["planner"].prompts[0][0]["tools"]]


@pytest.fixture(scope="module")
def real(finished_run):
    """The tiny model itself, which writes noise."""
    with serving(misstep.load(finished_run, "runtime.dtype=float32")._runtime) as client:
        yield client


def test_tool_choice_none_offers_no_tool(runtime):
    with serving(served := runtime("Hello.")) as client:
        assert ask(client, GO, tool_choice="none").choices[0].message.content == "Hello."
    assert offered(served) == []


@pytest.mark.parametrize("replies", [[FIND], ["Hello.", '{"name": "Ben"}']])
def test_a_named_tool_is_called_even_when_the_planner_would_talk(runtime, replies):
    with serving(served := runtime(*replies)) as client:
        reply = ask(client, GO, tool_choice={"type": "function", "function": {"name": "find_member"}})
    [made] = reply.choices[0].message.tool_calls
    assert (made.function.name, made.function.arguments, offered(served)) == (
        "find_member",
        '{"name": "Ben"}',
        ["find_member"],
    )


def test_a_required_call_is_a_read_where_the_agent_wants_none(runtime):
    tools = [tool for tool in TOOLS if tool["function"]["name"] in ("find_member", "lend_book")]
    with serving(runtime("Hello.", '{"name": "Ben"}')) as client:
        reply = ask(client, GO, tools=tools, tool_choice="required")
    assert reply.choices[0].message.tool_calls[0].function.name == "find_member"


def test_a_required_call_never_invents_a_change(runtime):
    tools = [tool for tool in TOOLS if tool["function"]["name"] == "lend_book"]
    with serving(runtime("Hello.", '{"member_id": 1, "title": "Emma"}')) as client:
        message = ask(client, GO, tools=tools, tool_choice="required").choices[0].message
    assert (message.tool_calls, message.refusal) == (None, "Hello.")


def test_noise_is_held_to_a_schema_and_a_schema_that_cannot_be_is_refused(real):
    def shaped(schema):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        return real.chat.completions.create(model="planner", messages=GO, response_format=form)

    fields = {"lent": {"type": "boolean"}, "to": {"enum": ["Ana", "Ben"]}}
    reply = shaped(
        {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    )
    assert json.loads(reply.choices[0].message.content)["to"] in ("Ana", "Ben")
    with pytest.raises(openai.BadRequestError, match="schema is not supported"):
        shaped({"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}})


@pytest.mark.parametrize("name", ["misstep", "planner"])
def test_the_token_limit_holds_on_each_api(real, name):
    chat = real.chat.completions.create(model=name, messages=GO, tools=TOOLS, max_tokens=3)
    response = real.responses.create(model=name, input=GO, max_output_tokens=3)
    message = anthropic_at(real).messages.create(model=name, messages=GO, max_tokens=3)
    assert (chat.choices[0].finish_reason, response.status, message.stop_reason) == (
        "length",
        "incomplete",
        "max_tokens",
    )
    assert chat.usage.completion_tokens == response.usage.output_tokens == message.usage.output_tokens == 3


def test_temperature_varies_the_planner_and_a_stream_is_the_same_text_in_pieces(real):
    def text(**more):
        return real.chat.completions.create(model="planner", messages=GO, max_tokens=12, **more)

    assert len({text(temperature=1.5).choices[0].message.content for _ in range(4)}) > 1
    pieces = [chunk.choices[0].delta.content or "" for chunk in text(stream=True)]
    assert "".join(pieces) == text().choices[0].message.content


class Slow(Talker):
    """It writes word by word, and waits to be let go before it ends."""

    def __init__(self, *replies):
        super().__init__(*replies)
        self.go = threading.Event()

    async def complete(self, requests):
        [turn] = await super().complete(requests)
        for end in range(len(turn.text) if requests[0].on_text else 0):
            requests[0].on_text(turn.text[:end] + "<tool" * (end == 5))
        assert await asyncio.to_thread(self.go.wait, 30)
        return [turn]


def test_words_arrive_before_the_reply_is_over_and_end_at_a_stop(runtime):
    served = runtime("", **REACT)
    served.policies["planner"] = planner = Slow("Ben has Dune now. END of it")
    with serving(served) as client:
        given = {"model": "misstep", "messages": GO, "max_tokens": 99, "stop_sequences": ["END"]}
        with anthropic_at(client).messages.stream(**given) as events:
            assert next(iter(events.text_stream))
            planner.go.set()
            message = events.get_final_message()
        whole = client.chat.completions.create(model="misstep", messages=GO, stop="END")
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "Ben has Dune now. ",
        "stop_sequence",
        "END",
    )
    assert whole.choices[0].message.content == message.content[0].text


def test_each_api_refuses_in_its_own_shape_and_by_name(runtime):
    with serving(runtime("Hello."), key="s3cret") as client:
        with pytest.raises(openai.BadRequestError) as stored:
            client.responses.create(model="misstep", input="Hi.", previous_response_id="resp_1")
        with pytest.raises(openai.BadRequestError, match="web_search"):
            client.responses.create(model="misstep", input="Hi.", tools=[{"type": "web_search"}])
        with pytest.raises(anthropic.NotFoundError) as missing:
            anthropic_at(client).messages.create(model="other", messages=GO, max_tokens=9)
        keyless = httpx2.post(client.base_url.join("messages"), json={})
        broken = httpx2.post(client.base_url.join("messages"), content=b"{", headers={"x-api-key": "s3cret"})
    assert stored.value.body["param"] == "previous_response_id"
    errors = missing.value.body, keyless.json(), broken.json()
    assert [(error["type"], error["error"]["type"]) for error in errors] == [
        ("error", kind) for kind in ("not_found_error", "authentication_error", "invalid_request_error")
    ]


def test_a_strict_schema_under_a_name_without_dots_is_the_tool_that_was_learned():
    schema = {"properties": {"to": {}, "cc": {}}, "required": ["to"]}
    known = {"email.send": Tool(name="email.send", parameters=schema, idempotent=True)}
    given = {"name": "email_send", "strict": True, "parameters": schema | {"required": ["to", "cc"]}}
    offer = Offer([given], known, None)
    assert (offer.tools, offer.client_names) == (known, {"email.send": "email_send"})


def test_words_stream_through_from_a_planner_at_an_endpoint(runtime, load):
    behind = runtime("", **REACT)
    behind.policies["planner"] = planner = Slow("Ben has Dune now.")
    with serving(behind) as there:
        role = (
            f"roles.planner.url={there.base_url}",
            "roles.planner.model=misstep",
            "roles.planner.trained=false",
        )
        with serving(load("format=native", "strategy=react", *role)._runtime) as client:
            pieces = []
            for chunk in client.chat.completions.create(model="misstep", messages=GO, stream=True):
                if piece := chunk.choices[0].delta.content:
                    pieces.append(piece)
                    planner.go.set()
    assert ("".join(pieces), len(pieces) > 1) == ("Ben has Dune now.", True)
