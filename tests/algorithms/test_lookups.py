import pytest
from transformers import AutoTokenizer

from chats import calls, result, user
from misstep import Task
from misstep.agents.spec import scripted
from misstep.algorithms.examples import Examples
from misstep.algorithms.lookups import borrowed_plans
from misstep.algorithms.sft_dataset import in_batches
from misstep.algorithms.solution_search import SolutionSearch
from misstep.algorithms.stored import from_episodes
from misstep.algorithms.targets import Example, encode
from misstep.backends.chat import Chat
from misstep.checks.tasks import check
from misstep.data.tasks import Splits
from misstep.types.plan import Call
from misstep.types.settings import Format
from talk import TASK, runner_of

EVAS = Task(goal="Delete Eva's email.", solution=['delete("m74")'])
NAMED = Task(goal="Delete m41.", solution=['delete("m41")'])
LOG = [
    user(TASK.goal),
    calls(("a", "search", {"sender": "Ben"})),
    result("a", [{"email_id": "m52", "sender": "Ben"}]),
    calls(("b", "delete", {"email_id": "m52"})),
    result("b", None),
    {"role": "assistant", "content": "Ben's email is gone."},
]


def examples(tmp_path, logs, form=Format.NATIVE):
    (tmp_path / "logs.py").write_text(f"def logs():\n    return {logs!r}")
    runner = runner_of(form=form, strategy="react", warm_start={"episodes": [f"{tmp_path}/logs.py:logs"]})
    runner.config.roles, runner.local = {}, ()
    runner.splits = Splits([TASK, EVAS, NAMED], [], [], 3)
    warnings = check(runner).warnings
    (make := Examples(runner)).adopt(from_episodes(make)[0])
    return make, warnings


def taught(make, task):
    return [
        [(c.name, c.arguments) for c in e.message.calls] or e.message.text
        for e in make.plan(make.teachable(task))
    ]


def test_a_solution_whose_id_comes_from_nowhere_is_counted_and_not_taught(tmp_path):
    make, warnings = examples(tmp_path, [])
    assert any(
        warning.startswith("2 solutions use an id") and 'email_id="m52"' in warning for warning in warnings
    )
    assert make.solved == [NAMED]
    assert make.plan(TASK) == []


def test_a_log_supplies_the_look_ups_and_the_words_and_a_similar_task_borrows_the_look_ups(tmp_path):
    make, _ = examples(tmp_path, [{"messages": LOG, "success": True}])
    assert taught(make, TASK) == [
        [("search", {"sender": "Ben"})],
        [("delete", {"email_id": "m52"})],
        "Ben's email is gone.",
    ]
    assert taught(make, EVAS) == [[("search", {"sender": "Eva"})], [("delete", {"email_id": "m74"})], "Done."]


def test_a_failed_log_lends_its_reads_but_not_its_writes_or_words(tmp_path):
    wrong = [*LOG[:3], calls(("b", "delete", {"email_id": "m41"})), *LOG[4:]]
    make, _ = examples(tmp_path, [{"messages": wrong, "success": False}])
    assert taught(make, TASK)[1:] == [[("delete", {"email_id": "m52"})], "Done."]


def test_reads_that_do_not_find_the_id_teach_nothing(tmp_path):
    astray = [LOG[0], calls(("a", "search", {"sender": "Bob"})), result("a", []), *LOG[3:]]
    assert examples(tmp_path, [{"messages": astray, "success": True}])[0].solved == [NAMED]


def test_the_plan_format_is_taught_to_look(tmp_path):
    make, _ = examples(tmp_path, [{"messages": LOG, "success": True}], Format.PLAN)
    make.runner = make.runner.with_agent(make.runner.config.model_copy(update={"strategy": "plan_solve"}))
    assert [e.text for e in make.plan(make.teachable(TASK))] == [
        '1. search(sender="Ben")\n...',
        '2. delete("m52")',
    ]


@pytest.mark.parametrize(("size", "expected"), [(2, ["aaaa", "bbbb", "aacc"]), (3, ["aaaaaa", "bbbbcc"])])
def test_conversations_with_the_same_tools_share_a_batch(size, expected):
    units = [[Example([{"role": "system", "content": "", "tools": [name]}], name)] * 2 for name in "ababac"]
    assert ["".join(example.text for example in batch) for batch in in_batches(units, size)] == expected


@pytest.mark.parametrize(
    ("source", "arguments", "target"),
    [
        ("Delete mail from Ann Lee", {"sender": "Ann Lee"}, "Delete mail from Ann"),
        ("Delete mail from Ann", {"senders": ["Ann"]}, "Delete mail from Bob"),
        ("Delete mail of May 12", {"day": "2023-05-12"}, "Delete mail of June 13"),
    ],
)
def test_reads_that_still_hold_the_other_goals_values_are_not_borrowed(source, arguments, target):
    known = [(Task(goal=source), [Call(1, "search", kwargs=arguments)])]
    assert list(borrowed_plans(Task(goal=target), known)) == []


def test_words_that_may_tell_of_a_call_that_was_left_out_are_not_taught(tmp_path):
    detour = [calls(("z", "delete", {"email_id": "ben"})), result("z", "Error: no such email")]
    make, _ = examples(tmp_path, [{"messages": [LOG[0], *detour, *LOG[1:]], "success": True}])
    assert taught(make, TASK)[-1] == "Done."


def test_a_summarys_wording_weighs_less_than_the_choice_to_speak(tmp_path, tiny_with_tools):
    make, _ = examples(tmp_path, [{"messages": LOG, "success": True}])
    chat = Chat(AutoTokenizer.from_pretrained(tiny_with_tools))
    *made, words = (encode(example, chat, 5).weights for example in make.plan(make.teachable(TASK)))
    assert ({*made[0], *made[1]}, words[0], {*words[1:]}) == ({1}, 1, {0.2})


def searched(make, *plans):
    attempts = make.runner.run([scripted(TASK, plan) for plan in plans], {})
    assert not any(attempt.success for attempt in attempts)
    return SolutionSearch(make).solutions([attempts], "key")[0]


def test_in_rl_a_failed_attempt_that_saw_the_id_lends_its_reads_to_the_solution(tmp_path):
    make, _ = examples(tmp_path, [])
    solved = searched(make, 'search(sender="Bob")', 'search(sender="Ben")\n...\ndelete("m41")')
    assert [[(c.name, c.arguments) for c in e.message.calls] for e in make.plan(solved)] == [
        [("search", {"sender": "Ben"})],
        [("delete", {"email_id": "m52"})],
        [],
    ]


def test_in_rl_attempts_that_never_saw_the_id_teach_nothing(tmp_path):
    assert searched(examples(tmp_path, [])[0], 'search(sender="Bob")', 'delete("m41")') is None


def test_only_the_tasks_that_logs_taught_count_as_logged(tmp_path):
    make, _ = examples(tmp_path, [{"messages": LOG, "success": True}])
    assert [make.is_logged(task) for task in make.solved] == [True, True, False]
