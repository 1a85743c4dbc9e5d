import json

import pytest

from chats import calls, result, says, user, write_log
from misstep import UserError
from misstep.algorithms.examples import Examples
from misstep.algorithms.sft_dataset import SftDataset
from misstep.algorithms.stored import from_episodes
from misstep.checks.tasks import check
from misstep.config.schema import Config
from misstep.data.tasks import Splits, load_splits
from misstep.types.settings import Format
from talk import EMAILS, Mailbox, runner_of


def chat(goal, *made, reply="Gone.", **more):
    """Each call is a name, its arguments and its result."""
    steps = [
        m for n, (*call, seen) in enumerate(made) for m in (calls((str(n), *call)), result(str(n), seen))
    ]
    return {"messages": [user(goal), *steps, says(reply)], **more}


def search(sender):
    return (
        "search",
        {"sender": sender},
        [{"email_id": k, "sender": n} for k, n in EMAILS.items() if n == sender],
    )


def delete(key):
    return "delete", {"email_id": key}, "null"


GOAL, GOOD = "Delete Ben's email.", (search("Ben"), delete("m52"))
OTHER = chat("Delete Eva's email.", search("Eva"), delete("m74"), success=True)


def bens_is_gone(task, env, answer):
    return env.emails.keys() == EMAILS.keys() - {"m52" if "Ben" in task.goal else "m74"}


def learned(tmp_path, *logs, checker=bens_is_gone, factory=Mailbox, **settings):
    (tmp_path / "test.jsonl").write_text(json.dumps({"goal": "Drop Eva's.", "solution": ['delete("m74")']}))
    runner = runner_of(
        factory, checker=checker, logs=[str(write_log(tmp_path / "log.jsonl", *logs))], **settings
    )
    runner.config.eval_tasks, runner.local = str(tmp_path / "test.jsonl"), ()
    warnings = check(runner).warnings
    adopted, mistakes = from_episodes(examples := Examples(runner))
    examples.adopt(adopted)
    return examples, mistakes, warnings


def taught(examples):
    [task] = (task for task in examples.solved if task.goal == GOAL)
    return [
        [(c.name, *c.arguments.values()) for c in e.message.calls] or e.message.text
        for e in examples.plan(task)
    ]


LEAN = [[("search", "Ben")], [("delete", "m52")]]


@pytest.mark.parametrize("checker", [bens_is_gone, None])
def test_a_good_log_is_a_task_with_a_solution_under_a_checker_or_by_its_label(tmp_path, checker):
    examples, *_ = learned(tmp_path, chat(GOAL, *GOOD, success=True), checker=checker)
    assert taught(examples) == [*LEAN, "Gone."]


@pytest.mark.parametrize(
    "needless",
    [
        [("delete", {"email_id": "ben"}, "Error: no such email")],
        [search("ben")],
        [search("ben@example.com")],
        [search("Ben"), search("Ben")],
    ],
)
def test_failed_and_needless_calls_are_not_imitated(tmp_path, needless):
    assert taught(learned(tmp_path, chat(GOAL, *needless, *GOOD, success=True))[0])[:-1] == LEAN


def test_an_empty_look_up_of_another_part_of_the_goal_stays(tmp_path):
    goal = "Delete Tom's and Ben's email."
    examples, *_ = learned(tmp_path, chat(goal, search("Tom"), *GOOD))
    assert examples.solved[0].solution[0] == 'search(sender="Tom")'


class WithBin(Mailbox):
    def restore(self, email_id: str):
        self.emails[email_id] = EMAILS[email_id]


def test_a_change_that_was_taken_back_is_not_imitated_nor_the_words_about_it(tmp_path):
    undo = ("restore", {"email_id": "m41"}, "null")
    log = chat(GOAL, GOOD[0], delete("m41"), GOOD[1], undo, reply="I put m41 back.")
    assert taught(learned(tmp_path, log, factory=WithBin)[0]) == [*LEAN, "Done."]


def test_a_change_that_was_taken_back_stays_if_a_read_between_saw_it(tmp_path):
    log = chat(
        GOAL, search("Ana"), delete("m41"), search("Ana"), ("restore", {"email_id": "m41"}, "null"), *GOOD
    )
    assert len(learned(tmp_path, log, factory=WithBin)[0].solved[0].solution) == 6


def test_a_log_that_only_reads_does_not_demand_its_needless_reads(tmp_path):
    examples, *_ = learned(tmp_path, chat(GOAL, search("ben"), search("Ben"), success=True), checker=None)
    assert examples.runner.splits.train[0].solution == ['search(sender="Ben")']


def test_the_replay_decides_and_not_the_label(tmp_path):
    wrong = chat(GOAL, search("Ana"), delete("m41"), success=True)
    examples, _, warnings = learned(tmp_path, wrong, OTHER, train={"max_edits": 0})
    assert (len(examples.runner.splits.train), len(examples.solved)) == (2, 1)
    assert any(warning.startswith("1 logs that seemed good fail on a replay") for warning in warnings)


def test_failed_logs_are_mended_where_each_has_a_part_right(tmp_path):
    greedy = chat(GOAL, *GOOD, search("Eva"), delete("m74"), success=False)
    assert taught(learned(tmp_path, greedy, OTHER)[0]) == [*LEAN, "Done."]


def test_a_failed_log_is_the_critics_pair_for_a_good_one(tmp_path):
    wrong = chat(GOAL, search("Ana"), delete("m63"), success=False)
    examples, mistakes, _ = learned(tmp_path, wrong, chat(GOAL, *GOOD, success=True))
    [pair] = SftDataset(examples, mistakes).for_critic(2, 0, lambda specs: [], {})
    verdicts = {"m63" in e.prompt[-1]["content"]: "verdict: failed" in e.text for e in pair}
    assert verdicts == {True: True, False: False}


def test_with_only_labels_a_goal_that_no_log_met_is_left_out(tmp_path):
    examples, _, warnings = learned(tmp_path, chat(GOAL, search("Ana"), success=False), OTHER, checker=None)
    assert [task.goal for task in examples.runner.splits.train] == ["Delete Eva's email."]
    assert any("1 goals with no good log are left out" in warning for warning in warnings)


def test_logs_that_do_not_fit_the_tools_are_refused_with_the_first_reason(tmp_path):
    with pytest.raises(UserError, match=r"too few succeed.*log.jsonl:1.*calls `remove`.*`setup`"):
        learned(tmp_path, chat(GOAL, ("remove", {"email_id": "m52"}, "ok"), success=True))


def test_a_tool_that_the_log_offers_and_that_is_gone_does_no_harm(tmp_path):
    tools = [{"name": name} for name in ("search", "delete", "fax")]
    assert taught(learned(tmp_path, chat(GOAL, *GOOD, tools=tools))[0])[:-1] == LEAN


def splits_of(tmp_path, logs, **settings) -> Splits:
    source = str(write_log(tmp_path / "log.jsonl", *logs))
    return load_splits(Config(model="", env="tools.py", logs=source, format=Format.NATIVE, **settings))


def test_a_conversations_turns_stay_in_one_split(tmp_path):
    logs = [{"messages": chat(f"Find {n}.", GOOD[0])["messages"] + OTHER["messages"]} for n in range(30)]
    splits = splits_of(tmp_path, logs)
    for split in (splits.train, splits.dev, splits.test):
        assert (
            {t.history[0].goal for t in split if t.history}
            == {t.goal for t in split if not t.history}
            != set()
        )


def test_no_log_of_a_test_task_is_trained_on_whatever_its_tools_and_later_turns(tmp_path):
    (tmp_path / "test.jsonl").write_text(json.dumps({"goal": GOAL, "tools": ["search"], "answer": "x"}))
    longer = {"messages": chat(GOAL, *GOOD)["messages"] + chat("Thanks.")["messages"]}
    splits = splits_of(tmp_path, [longer, OTHER], eval_tasks=str(tmp_path / "test.jsonl"))
    assert [task.goal for task in splits.train + splits.dev] == ["Delete Eva's email."]


def test_one_goal_with_two_setups_is_two_tasks_and_a_bad_line_is_counted(tmp_path):
    logs = [chat(GOAL, *GOOD, setup={"n": 1}), "{cut", chat(GOAL, *GOOD, metadata={"setup": '{"n": 2}'})]
    splits = splits_of(tmp_path, logs)
    assert sorted(task.setup["n"] for task in splits.train + splits.test) == [1, 2]
    assert "1 lines are left out" in splits.warnings[0] and "log.jsonl:2" in splits.warnings[0]


class Calendar:
    def reset(self):
        self.booked = []

    def book(self, name: str, start: str, room: str):
        if room not in ("north", "south"):
            return "There is no such room."
        self.booked.append([name, start, room])
        return "Booked."


def is_booked(task, env, answer):
    return env.booked == [[task.goal.split()[1], "13:00", "south"]]


def booking(name, start, room, *before):
    made = (("book", {"name": name, "start": start, "room": own}, "Booked.") for own in (*before, room))
    return chat(f"Book {name} in.", *made, success=(start, room) == ("13:00", "south"))


def booked(tmp_path, *logs, **settings):
    (tmp_path / "test.jsonl").write_text(json.dumps({"goal": "Book Zoe in."}))
    source = str(write_log(tmp_path / "log.jsonl", *logs))
    runner = runner_of(Calendar, checker=is_booked, logs=[source], **settings)
    runner.config.eval_tasks, runner.local = str(tmp_path / "test.jsonl"), ()
    check(runner)
    return {task.goal.split()[1]: task.solution for task in from_episodes(Examples(runner))[0]}


def right(*names):
    return {name: [f'book(name="{name}", start="13:00", room="south")'] for name in names}


def test_a_call_that_was_refused_in_a_plain_sentence_is_not_imitated(tmp_path):
    assert booked(tmp_path, booking("Ana", "13:00", "south", "South room")) == right("Ana")


def test_a_failed_log_gets_the_values_that_worked_for_other_goals(tmp_path):
    logs = [*(booking(name, "13:00", "south") for name in ("Ana", "Ben")), booking("Eva", "08:30", "north")]
    assert booked(tmp_path, *logs) == right("Ana", "Ben", "Eva")
    assert booked(tmp_path, *logs, train={"max_edits": 0}) == right("Ana", "Ben")


def test_a_number_is_nudged_and_what_that_finds_mends_the_logs_that_were_far_off(tmp_path):
    starts = {"Ana": "08:30", "Ben": "15:00", "Eva": "12:00"}
    logs = [booking(name, start, "south") for name, start in starts.items()]
    assert booked(tmp_path, *logs) == right(*starts)


def test_a_failed_log_that_took_the_wrong_row_gets_another(tmp_path):
    def second_is_gone(task, env, answer):
        return EMAILS.keys() - env.emails.keys() == {"m74" if "Eva" in task.goal else "m63"}

    log = chat("Delete Ana's newer email.", search("Ana"), delete("m41"), success=False)
    examples, *_ = learned(tmp_path, log, OTHER, checker=second_is_gone)
    assert ['search(sender="Ana")', "delete(email_id=$1[1].email_id)"] in [
        task.solution for task in examples.solved
    ]


def bens_stays(task, env, answer):
    return env.emails == EMAILS if "Ben" in task.goal else bens_is_gone(task, env, answer)


def test_a_log_that_only_spoke_is_not_taught_where_a_good_one_looked(tmp_path):
    logs = chat(GOAL, reply="I am unable to.", success=True), chat(GOAL, search("Ben"), reply="It can stay.")
    examples, *_ = learned(tmp_path, *logs, checker=bens_stays)
    assert taught(examples) == [LEAN[0], "It can stay."]


def test_a_log_whose_only_look_up_was_a_guess_is_not_taught_as_a_bare_claim(tmp_path):
    log = chat(GOAL, search("ben@example.com"), reply="There is none.")
    examples, *_ = learned(tmp_path, log, OTHER, checker=bens_stays)
    assert [task.goal for task in examples.solved] == ["Delete Eva's email."]


class Lenient(Mailbox):
    def delete(self, email_id: str):
        return "Gone." if self.emails.pop(email_id, None) else "There is no such email."


def test_dithering_after_the_work_is_done_is_not_imitated(tmp_path):
    log = chat(GOAL, *GOOD, GOOD[0], GOOD[1], GOOD[0], reply="Ben has no email to delete.")
    assert taught(learned(tmp_path, log, factory=Lenient)[0]) == [*LEAN, "Done."]


def test_a_goal_whose_logs_never_came_near_borrows_a_similar_goals_solution(tmp_path):
    lost = chat(GOAL, search("ben@example.com"), reply="There is none.", success=False)
    assert taught(learned(tmp_path, lost, OTHER)[0]) == [*LEAN, "Done."]
