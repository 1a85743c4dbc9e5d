import gzip
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chats import calls, lending, result, says, user, write_log
from misstep.core import limits
from misstep.core.errors import UserError
from misstep.data.logs.conversations import read_conversation
from misstep.data.logs.episodes import episodes_of, may_be_solved
from misstep.data.logs.importing import import_logs
from misstep.data.redaction import Redactor
from misstep.types.episode import Episode

PLAN = ['find_member(name="Ben")', 'lend_book(member=$1.id, title="Dune")']
LEND = {"member": 2, "title": "Dune"}


def anthropic(key, name, arguments, value):
    used = {"type": "tool_use", "id": key, "name": name, "input": arguments}
    seen = {"type": "tool_result", "tool_use_id": key, "content": [{"type": "text", "text": value}]}
    thought = {"type": "thinking", "thinking": "hm"}
    return [{"role": "assistant", "content": [thought, used]}, {"role": "user", "content": [seen]}]


def older(name, arguments, value):
    call = {"role": "assistant", "content": None, "function_call": {"name": name, "arguments": arguments}}
    return [call, {"role": "function", "name": name, "content": value}]


GOAL, DONE = lending()[0], lending()[-1]
FORMS = {
    "openai": {"messages": lending()},
    "parts": {"messages": [user([{"type": "text", "text": GOAL["content"]}]), *lending()[1:]]},
    "capitals": {"Messages": [{key.title(): value for key, value in m.items()} for m in lending()]},
    "bare list": json.dumps(lending()),
    "text": {"messages": json.dumps(lending())},
    "request and response": {
        "request": {"messages": lending()[:-1]},
        "response": {"choices": [{"message": DONE}]},
    },
    "function_call": [
        GOAL,
        *older("find_member", '{"name": "Ben"}', '{"id": 2}'),
        *older("lend_book", LEND, "ok"),
        DONE,
    ],
    "anthropic": {
        "system": "Be brief.",
        "messages": [
            GOAL,
            *anthropic("a", "find_member", {"name": "Ben"}, '{"id": 2}'),
            *anthropic("b", "lend_book", LEND, "ok"),
        ],
        "response": {"role": "assistant", "content": [{"type": "text", "text": "Done."}]},
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_episode(imported, form):
    [episode] = imported(FORMS[form])
    assert (episode.task.goal, episode.origin.reply, episode.success) == (GOAL["content"], "Done.", None)
    assert [(step.call, step.result) for step in episode.steps] == list(
        zip(PLAN, [{"id": 2}, "ok"], strict=True)
    )


LINES = [{"messages": lending(name)} for name in ("Ben", "Zoë")]
JSONL = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
SYSTEM = {"role": "system", "content": "Be brief."}
FILES = {
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "joined.jsonl": JSONL.replace('{"messages"', '\ufeff{"messages"').encode(),
    "log.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(LINES).encode(),
    "indented.json": json.dumps(LINES, indent=2, ensure_ascii=False).encode("utf-16"),
    "jq.json": "\n".join(json.dumps(line, indent=2) for line in LINES).encode(),
    "lists.jsonl": "\n".join(json.dumps(line["messages"]) for line in LINES).encode(),
    "loose.jsonl": "\n".join(json.dumps(m) for line in LINES for m in [SYSTEM, *line["messages"]]).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_a_log_reads_the_same(imported, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    found = imported(log=tmp_path / name)
    assert [(e.task.goal, len(e.steps), e.earlier) for e in found] == [
        (f"Lend Dune to {who}.", 2, []) for who in ("Ben", "Zoë")
    ]


def test_parallel_results_find_their_calls_and_strays_are_counted(imported):
    made = calls(*((key, "find_member", {"name": key}) for key in ("Ana", "Ben", "Eva")))
    [episode] = imported([user("go"), made, result("Ben", "b"), result("Zed", "z"), result("Ana", "a")])
    assert [(s.result, s.status) for s in episode.steps] == [("a", "ok"), ("b", "ok"), (None, "unknown")]
    assert (imported.said["results_with_no_call"], imported.said["calls_with_no_result"]) == (1, 1)
    assert episode.success is None


def test_a_line_for_each_request_gives_one_episode_with_the_usage_of_all(imported):
    usage = {"prompt_tokens": 100, "completion_tokens": 7}
    lines = [
        {"messages": chat[:end], "response": {"choices": [{"message": chat[end]}], "usage": usage}}
        for end in (1, 3, 5)
        for chat in (lending("Ana"), lending("Ben"))
    ]
    found = imported(*lines)
    assert [(len(e.steps), e.cost.tokens, e.origin.is_estimated) for e in found] == [(2, 321, False)] * 2


def test_bad_lines_are_set_aside_with_place_and_reason_and_the_rest_import(imported, monkeypatch):
    monkeypatch.setattr(limits, "LINE_CHARS", 5000)
    bad = ['{"id": 1}', "[" * 2000, '"' + "x" * 12_000 + '"', '{"messages": [{"content": "password: hunter22']
    assert len(imported(lending("Ana"), *bad[:3], lending(), bad[3])) == 2
    rejected = [json.loads(line) for line in Path(imported.said["rejects"]).read_text().splitlines()]
    assert [line["place"].rpartition(":")[2] for line in rejected] == ["2", "3", "4", "6"]
    words = ["no list of `messages`", "nested more than", "longer than", "not valid JSON"]
    assert all(own in line["reason"] for own, line in zip(words, rejected, strict=True))
    assert "hunter22" not in rejected[-1]["text"]


def test_a_log_with_nothing_readable_writes_nothing_and_an_existing_file_is_kept(cli, tmp_path):
    log = write_log(tmp_path / "log.jsonl", "hello")
    assert "log.jsonl:1: not valid JSON" in cli("import", log, "--out", tmp_path / "out.jsonl")["error"]
    assert "already exists" in cli("import", log, "--out", log)["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["log.jsonl"]


@pytest.mark.parametrize(
    ("value", "status"),
    [
        ({"error": {"message": "no such id"}}, "error"),
        ({"success": False}, "error"),
        ("KeyError: 'x'", "error"),
        ("Error: request timed out", "timeout"),
        ("Error: 429 Too Many Requests", "down"),
        ({"error": None, "id": 1}, "ok"),
        ("Errors found: 0", "ok"),
    ],
)
def test_errors_are_told_from_results(imported, value, status):
    [episode] = imported([user("go"), calls(("a", "f", {})), result("a", value), says("Hm.")])
    assert (episode.steps[0].status, may_be_solved(episode)) == (status, status == "ok")


def test_a_label_in_the_log_overrules_what_the_errors_suggest(imported):
    fixed, wrong = imported(lending(slips=True), {"messages": lending("Ana"), "success": False})
    assert (fixed.success, [step.attempt for step in fixed.steps]) == (None, [0, 1, 1])
    assert (wrong.success, wrong.origin.is_labelled) == (False, True)


def test_only_values_that_came_from_a_result_become_references(imported):
    found = {"orders": [{"code": "A-1734", "items": 2, "city": "Rome"}]}
    second = calls(("b", "ship", {"orders": ["A-1734"], "days": 2, "to": "Rome"}))
    [episode] = imported([user("Ship it to rome."), calls(("a", "orders", {})), result("a", found), second])
    assert episode.steps[1].call == 'ship(orders=[$1.orders[0].code], days=2, to="Rome")'


def test_each_user_turn_is_an_episode_that_knows_the_earlier_ones(imported):
    first, second = imported([*lending(), *lending("Ana", "Emma", 1)])
    assert (second.task.goal, second.context) == ("Lend Emma to Ana.", first.messages)
    assert [(s.action, s.result) for s in second.earlier[0].steps] == [
        (s.action, s.result) for s in first.steps
    ]


KEY = "sk-" + "a1" * 12
PRIVATE = [
    user(f"I am ana@corp.org, +44 20 7946 0958, card 4111 1111 1111 1111. Use {KEY}, swordfish, 4111222."),
    calls(("a", "login", {"email": "ana@corp.org", "password": "swordfish", "max_tokens": 50})),
    result("a", {"access_token": "t0ps3cr3t", "last_name": "Okafor", "url": "db://me:pa55w0rd@host/x"}),
    calls(("b", "read", {"session": "t0ps3cr3t"})),
    says(f"Done, Ms Okafor, with {KEY}."),
]


@pytest.mark.parametrize("flags", [(), ("--redact-personal",)])
def test_keys_always_go_and_personal_details_on_request(imported, tmp_path, flags):
    [episode] = imported(PRIVATE, flags=flags)
    text = (tmp_path / "out.jsonl").read_text()
    assert not [secret for secret in (KEY, "swordfish", "t0ps3cr3t", "pa55w0rd") if secret in text]
    assert {own in text for own in ("ana@corp.org", "7946", "1111 1111", "Okafor")} == {not flags}
    assert "4111222" in text and episode.steps[0].arguments["max_tokens"] == 50
    assert episode.steps[0].arguments["email"] in episode.task.goal
    assert episode.steps[1].call == "read(session=$1.access_token)"


def test_a_key_in_a_tools_schema_goes_and_its_arguments_stay(imported, tmp_path):
    password = {"type": "string", "default": "swordfish"}
    schema = {"properties": {"password": password, "id": {"description": f"As in {KEY}", "default": 7}}}
    [episode] = imported({"messages": lending(), "tools": [{"name": "login", "parameters": schema}]})
    assert not [own for own in (KEY, "swordfish") if own in (tmp_path / "out.jsonl").read_text()]
    [tool] = episode.origin.tools
    assert (tool.properties["password"]["type"], tool.properties["id"]["default"]) == ("string", 7)


def test_half_a_character_does_not_stop_an_import(imported):
    [episode] = imported([user("cut \ud83d"), calls(("a", "f", {"x": "\ud83d"})), result("a", "\ud83d")])
    assert episode.task.goal.startswith("cut ") and len(episode.steps) == 1


WORDS = (
    "role content tool_calls function name arguments id type tool_use_id input usage parameters properties"
)
KINDS = ["user", "assistant", "tool", "text", "tool_use", "tool_result", "{}", '{"error": 1}', "a"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.sampled_from(KINDS),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS.split()), inner, max_size=4)
    ),
    max_leaves=10,
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(KINDS[:3])},
    optional=dict.fromkeys(("content", "tool_calls", "function_call", "tool_call_id", "name"), VALUES),
)


@given(st.lists(MESSAGES | st.sampled_from(lending()), max_size=6), VALUES)
def test_any_conversation_is_refused_with_a_reason_or_gives_episodes_that_read_back(messages, tools):
    try:
        talk = read_conversation({"messages": [user("go"), *messages], "tools": tools})
    except ValueError as error:
        assert type(error) is ValueError
        return
    found = list(episodes_of("log:1", talk, Redactor(personal=True)))
    assert sum(len(e.steps) for e in found) == sum(len(message.calls) for message in talk.messages)
    assert [Episode.model_validate_json(e.model_dump_json()).task for e in found] == [e.task for e in found]


@given(st.binary(max_size=40) | st.integers(0, 900).map(lambda end: json.dumps(LINES).encode()[:end]))
def test_any_bytes_are_imported_or_refused_by_name(data):
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).write_bytes(data)
        try:
            assert import_logs([log], Path(folder, "out"), False)["episodes"]
        except UserError as error:
            assert str(log) in str(error)


@pytest.mark.parametrize(
    "text", ["[" * 10**6, '{"messages": [' + "[]," * 10**3 + "[]]}"], ids=["deep", "wide"]
)
def test_vast_json_is_refused_before_it_is_built(cli, tmp_path, monkeypatch, text):
    monkeypatch.setattr("misstep.core.limits.VALUES", 500)
    monkeypatch.setattr("misstep.core.limits.check_size", None)
    (tmp_path / "log").write_text(text)
    assert "more than" in cli("import", tmp_path / "log", "--out", tmp_path / "out")["error"]
