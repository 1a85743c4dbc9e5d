import json

import pytest

from chats import calls, result, user
from misstep import UserError, read_episodes
from misstep.data.logs.tasks import logged_tasks
from misstep.types.settings import Format

SYSTEM = {"role": "system", "content": "Be brief."}


def imported(cli, tmp_path, messages, name="episodes.jsonl"):
    (tmp_path / "log.jsonl").write_text(json.dumps({"messages": messages}))
    cli("import", tmp_path / "log.jsonl", "--out", tmp_path / name)
    return tmp_path / name


def chatter(turns):
    return [
        m for n in range(turns) for m in (user(f"turn {n}"), {"role": "assistant", "content": f"reply {n}"})
    ]


def test_an_import_keeps_the_system_prompt_every_turn_and_the_words_beside_a_call(cli, tmp_path):
    lookup = calls(("a", "find", {"name": "fern"})) | {"content": "Looking."}
    messages = [SYSTEM, *chatter(5), user("Find it."), lookup, result("a", {"bed": 2}), chatter(1)[1]]
    *_, last = read_episodes(imported(cli, tmp_path, messages))
    assert (last.system, last.reply) == ("Be brief.", "reply 0")
    assert [(turn.goal, turn.reply) for turn in last.earlier] == [
        (f"turn {n}", f"reply {n}") for n in range(5)
    ]
    assert (last.messages[-3].text, last.messages[-2].result) == ("Looking.", {"bed": 2})


def test_a_long_conversation_is_stored_once_and_read_back_whole(cli, tmp_path):
    short, long = (imported(cli, tmp_path, chatter(turns), f"{turns}.jsonl") for turns in (100, 1000))
    assert long.stat().st_size < 10 * short.stat().st_size
    *_, last = read_episodes(short)
    assert [message.text for message in last.messages] == [message["content"] for message in chatter(100)]
    assert last.messages[last.opening].text == "turn 99"
    short.write_text(short.read_text().splitlines()[-1])
    with pytest.raises(UserError, match="goes on from episode"):
        list(read_episodes(short))


def test_a_logged_question_becomes_a_task_only_in_the_native_format(cli, tmp_path):
    asks = {"role": "assistant", "content": "Which plant?"}
    messages = [
        SYSTEM,
        user("Water it."),
        asks,
        user("The fern."),
        calls(("a", "water", {})),
        result("a", 1),
        asks,
    ]
    path = str(imported(cli, tmp_path, messages))
    question, action = logged_tasks([path], 12, [], Format.NATIVE)
    assert (question.solution, question.reply, question.system) == ([], "Which plant?", "Be brief.")
    assert [message.text for message in action.history[0].messages] == ["Which plant?"]
    assert [task.goal for task in logged_tasks([path], 12, [], Format.PLAN)] == ["The fern."]


def test_a_logged_change_that_was_undone_and_made_again_is_taught_whole(cli, tmp_path):
    switches = [
        m for on in (True, True, False, True) for m in (calls(("a", "set", {"on": on})), result("a", "ok"))
    ]
    path = imported(cli, tmp_path, [user("Blink."), *switches, chatter(1)[1]])
    assert logged_tasks([str(path)], 12, [])[0].solution == ["set(on=True)", "set(on=False)", "set(on=True)"]
