"""One conversation in each form that people bring, and what a log says of its outcome."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chats import calls, lending, result, says, user
from misstep.core.errors import UserError
from misstep.data.logs.conversations import read_conversations
from misstep.data.logs.episodes import episodes_of
from misstep.data.logs.tasks import logged_tasks
from misstep.data.results import observation_of, value_of
from misstep.types.settings import Format

GOAL, SYSTEM, REPLY = "Lend Dune to Ben.", "Be brief.", "Lent."
STEPS = [
    ("a", "find", {"name": "ben"}, "nobody has that name", True),
    ("b", "find", {"name": "Ben"}, {"id": "m-41"}, False),
    ("c", "lend", {"member": "m-41"}, "ok", False),
]
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}}
TOOL = {"name": "find", "parameters": SCHEMA}


def each(entries):
    return [entry for step in STEPS for entry in entries(*step)]


def worded(value, failed):
    return f"Error: {value}" if failed else value if isinstance(value, str) else json.dumps(value)


def chat():
    steps = each(lambda k, n, a, v, e: [calls((k, n, a)), result(k, worded(v, e))])
    return [{"role": "system", "content": SYSTEM}, user(GOAL), *steps, says(REPLY)]


def responses():
    items = each(
        lambda k, n, a, v, e: [
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "id": f"fc_{k}", "call_id": k, "name": n, "arguments": json.dumps(a)},
            {
                "type": "function_call_output",
                "call_id": k,
                "output": [{"type": "input_text", "text": worded(v, e)}],
            },
        ]
    )
    return [user(GOAL), *items], says([{"type": "output_text", "text": REPLY}]) | {"type": "message"}


def bedrock():
    def entries(key, name, arguments, value, failed):
        seen = {"toolUseId": key, "content": [{"text" if isinstance(value, str) else "json": value}]}
        return [
            says(
                [{"reasoningContent": {}}, {"toolUse": {"toolUseId": key, "name": name, "input": arguments}}]
            ),
            user([{"toolResult": seen | {"status": "error" if failed else "success"}}]),
        ]

    return {
        "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
        "messages": [user([{"text": GOAL}]), *each(entries)],
        "toolConfig": {"tools": [{"toolSpec": {"name": "find", "inputSchema": {"json": SCHEMA}}}]},
    }, {"output": {"message": says([{"text": REPLY}])}}


def gemini():
    steps = each(
        lambda k, n, a, v, e: [
            {
                "role": "model",
                "parts": [
                    {"text": "Hm.", "thought": True},
                    {"functionCall": {"name": n, "args": a}, "text": None},
                ],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": n, "response": {"error" if e else "output": v}}}],
            },
        ]
    )
    declared = {"name": "find", "parameters": {"type": "OBJECT", "properties": {"name": {"type": "STRING"}}}}
    return {
        "request": {
            "systemInstruction": {"parts": [{"text": SYSTEM}]},
            "contents": [{"parts": [{"text": GOAL}]}, *steps],
            "tools": [{"functionDeclarations": [declared]}],
        },
        "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": REPLY}]}}]},
    }


def hermes():
    steps = each(
        lambda k, n, a, v, e: [
            ("gpt", f"<think>Hm.</think><tool_call>\n{ {'name': n, 'arguments': a} }\n</tool_call>"),
            ("human", f"<tool_response>{json.dumps({'name': n, 'content': worded(v, e)})}</tool_response>"),
        ]
    )
    turns = [
        ("system", f"{SYSTEM} <tools></tools><tools>{json.dumps([TOOL])}</tools>"),
        ("human", GOAL),
        *steps,
        ("gpt", REPLY),
    ]
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


def sharegpt():
    steps = each(
        lambda k, n, a, v, e: [
            ("function_call", json.dumps({"name": n, "arguments": a})),
            ("observation", worded(v, e)),
        ]
    )
    turns = [{"from": speaker, "value": text} for speaker, text in [("human", GOAL), *steps, ("gpt", REPLY)]]
    return {"conversations": turns, "system": SYSTEM, "tools": json.dumps([TOOL])}


def typed():
    steps = each(
        lambda k, n, a, v, e: [
            says(
                [
                    {"type": "reasoning", "value": "Hm."},
                    {"type": "tool_call", "value": json.dumps({"name": n, "arguments": a})},
                ]
            ),
            {"role": "tool", "content": [{"type": "text", "value": worded(v, e)}]},
        ]
    )
    messages = [user([{"type": "text", "value": GOAL}]), *steps, says([{"type": "text", "value": REPLY}])]
    return {"system": SYSTEM, "messages": messages, "tools": [TOOL]}


def spans():
    """Only the tool's own span says that the first call failed."""
    history, made = [{"role": "user", "parts": [{"type": "text", "content": GOAL}]}], []

    def model_span(part):
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": SYSTEM}]),
            "gen_ai.tool.definitions": json.dumps([TOOL]),
            "gen_ai.input.messages": json.dumps(history),
            "gen_ai.output.messages": json.dumps([message := {"role": "assistant", "parts": [part]}]),
        }
        history.append(message)
        made.append((attributes, False))

    for key, name, arguments, value, failed in STEPS:
        model_span({"type": "tool_call", "id": key, "name": name, "arguments": arguments})
        made.append(({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.id": key}, failed))
        history.append(
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": key, "response": value}]}
        )
    model_span({"type": "text", "content": REPLY})
    return made[::-1]


def otlp():
    listed = [
        {"traceId": "7e", "spanId": str(n), "status": {"code": 2 if failed else 0}}
        | {"attributes": [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]}
        for n, (attributes, failed) in enumerate(spans())
    ]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": part}]}]} for part in (listed[:3], listed[3:])]


def langfuse():
    generations = [
        {"type": "GENERATION", "input": {"messages": chat()[:end], "tools": [TOOL]}, "output": chat()[end]}
        for end in (8, 2, 4, 6)
    ]
    return {"id": "t", "input": GOAL, "output": REPLY, "observations": [{"type": "SPAN"}, *generations]}


FORMS = {
    "responses": [
        {"instructions": SYSTEM, "input": responses()[0], "output": [responses()[1]], "tools": [TOOL]}
    ],
    "loose responses": [chat()[0], *responses()[0], responses()[1]],
    "bedrock": [bedrock()[0] | bedrock()[1]],
    "bedrock invocation": [
        {"input": {"inputBodyJson": bedrock()[0]}, "output": {"outputBodyJson": bedrock()[1]}}
    ],
    "gemini": [gemini()],
    "hermes": [hermes()],
    "sharegpt": [sharegpt()],
    "typed values": [typed()],
    "otlp": otlp(),
    "console spans": [
        {"context": {"trace_id": "0x7e", "span_id": str(n)}, "attributes": attributes}
        | {"status": {"status_code": "ERROR" if failed else "UNSET"}}
        for n, (attributes, failed) in enumerate(spans())
    ],
    "langfuse": [langfuse()],
    "langfuse trace": [{"input": chat()[:-1], "output": REPLY, "observations": []}],
    "trajectory": [{"traj": chat(), "tools": [TOOL]}],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_episode(imported, form):
    [episode] = imported(*FORMS[form])
    assert (episode.task.goal, episode.system[:9], episode.reply, episode.success) == (
        GOAL,
        SYSTEM,
        REPLY,
        None,
    )
    assert [(s.tool, s.arguments, s.result, s.status) for s in episode.steps] == [
        (name, arguments, None if failed else value, "error" if failed else "ok")
        for _, name, arguments, value, failed in STEPS
    ]
    assert STEPS[0][3] in episode.steps[0].error
    assert not any(message.text for message in episode.messages if message.calls)
    has_tools = form not in ("loose responses", "langfuse trace")
    assert [tool.properties for tool in episode.origin.tools] == [SCHEMA["properties"]] * has_tools
    assert (imported.said["rejected"], imported.said["not_understood"]) == (0, {})


@pytest.mark.parametrize(
    ("label", "success", "score"),
    [
        ({"success": False}, False, 0),
        ({"success": "false"}, False, 0),
        ({"metadata": {"success": "True"}}, True, 1),
        ({"reward": 0.5}, False, 0.5),
        ({"reward": -1}, False, 0),
        ({"reward": 1.0}, True, 1),
        ({"reward": 7}, None, None),
        ({"success": "maybe"}, None, None),
        ({}, None, None),
    ],
)
def test_a_label_belongs_to_every_turn(imported, label, success, score):
    episodes = imported({"messages": [*lending(), user("Thanks, bye.")]} | label)
    assert [(episode.success, episode.score) for episode in episodes] == [(success, score)] * 2
    assert bool(imported.said["not_understood"]) == (bool(label) and success is None)


def test_logs_alone_teach_no_failure_no_unlabelled_refusal_and_nothing_half_read(imported, tmp_path):
    picture = user([{"type": "text", "text": "Lend this."}, {"type": "image_url", "image_url": {"url": "x"}}])
    episodes = imported(
        {"messages": [*lending("Ana"), user("Bye."), says("Bye.")], "success": False},
        [user("Cancel it"), says("I can't do that")],
        {"messages": [picture, *lending()[1:]], "success": True},
        [user("Lend Dune."), says("To whom?")],
        lending(),
    )
    assert (episodes[3].task.goal, episodes[3].success) == ("Lend this.", None)
    assert imported.said["not_understood"] == {"image_url": 1}
    tasks = logged_tasks([str(tmp_path / "out.jsonl")], 12, [], Format.NATIVE)
    assert [task.goal for task in tasks] == ["Lend Dune.", GOAL]


@pytest.mark.parametrize("key", ["session_id", "conversationId", "user_id"])
def test_sessions_that_interleave_are_kept_apart_with_their_labels(imported, key):
    pairs = zip(lending("Ana"), lending("Ben"), strict=True)
    lines = [message | {key: n} for pair in pairs for n, message in enumerate(pair)]
    episodes = imported(*lines, {key: 0, "success": False})
    assert {(e.task.goal, e.steps[0].arguments["name"], len(e.steps), e.success) for e in episodes} == {
        ("Lend Dune to Ana.", "Ana", 2, False),
        (GOAL, "Ben", 2, None),
    }


def test_an_unknown_form_is_refused_with_the_known_ones(cli, tmp_path):
    (log := tmp_path / "log.jsonl").write_text('{"instruction": "Sum.", "input": "1 2", "output": "3"}')
    error = cli("import", log, "--out", tmp_path / "out.jsonl")["error"]
    assert all(words in error for words in ("log.jsonl:1", "Responses", "Gemini", "Langfuse", "Hermes"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (
            "[{'at': datetime.date(2024, 5, 1), 'n': np.int64(3), 'x': None}]",
            [{"at": "2024-05-01", "n": 3, "x": None}],
        ),
        ("Member(id=2, fee=Decimal('1.50'), tags=('a',))", {"id": 2, "fee": "1.50", "tags": ["a"]}),
        ('{"type": "text", "text": "{\\"id\\": 2}"}', {"id": 2}),
        ("print(1)", "print(1)"),
        ("[__import__('os').getpid()]", "[__import__('os').getpid()]"),
        ("Lent (to Ben)", "Lent (to Ben)"),
    ],
)
def test_results_are_read_as_clients_print_them(text, value):
    assert value_of(text) == value


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("no such member\n\nFix the errors and try again.", "error"),
        ("Error: ValueError('x')\n Please fix your mistakes.", "error"),
        ("An error occurred while running the tool.", "error"),
        ("Tool 'lend' timed out after 5 seconds.", "timeout"),
    ],
)
def test_each_frameworks_words_for_an_exception_are_a_failure(text, status):
    seen = observation_of(value_of(text))
    assert seen.status == status
    assert "try again" not in seen.error


def mutations(value):
    """Each is the record with one of its values replaced."""
    junk = st.sampled_from([None, 3, "x", [], {}, [[]], [3], {"a": 1}, [{"type": {}}], True])
    if not value or not isinstance(value, dict | list):
        return junk

    def below(key):
        return mutations(value[key]).map(
            lambda new: (
                value | {key: new} if isinstance(value, dict) else [*value[:key], new, *value[key + 1 :]]
            )
        )

    inner = st.sampled_from([*value] if isinstance(value, dict) else range(len(value))).flatmap(below)
    return st.one_of(inner, inner, inner, junk)


@pytest.mark.parametrize("form", [form for form, records in FORMS.items() if len(records) == 1])
@given(data=st.data())
def test_a_damaged_record_is_read_or_refused_with_a_reason(form, data):
    try:
        for talk in read_conversations(data.draw(mutations(FORMS[form][0]))):
            assert all(episode.task.goal for episode in episodes_of("log", talk))
    except (ValueError, UserError) as error:
        assert type(error) is ValueError
