import pytest

from misstep import Cannot, Task, read_episodes
from misstep.agents.spec import RolloutSpec, scripted
from misstep.data.episode_files import write_episodes
from misstep.data.tasks import read_tasks
from misstep.types.episode import Outcome, Stop
from misstep.types.messages import ASSISTANT, Message, Status, ToolCall
from misstep.types.settings import Format
from talk import (
    DELETE,
    FAILED,
    SEARCH,
    SOLVED,
    TASK,
    Mailbox,
    Talker,
    call,
    converse,
    runner_of,
    spoken,
    together,
)


def test_the_planner_calls_reads_and_goes_on_until_it_replies_in_words():
    planner = Talker(call("search", "Let me look.", sender="Ben"), DELETE, "It is gone.")
    episode = converse(runner_of(strategy="react", system="Be brief."), planner)
    assert (episode.success, episode.stop, episode.reply) == (True, Stop.FINISHED, "It is gone.")
    assert planner.prompts[-1][0]["content"] == "Be brief."
    assert [tool["function"]["name"] for tool in planner.prompts[-1][0]["tools"]] == ["search", "delete"]
    assert spoken(planner.prompts[-1]) == [
        ("user", "Delete Ben's email."),
        ("assistant", "Let me look."),
        ("tool", '[{"email_id": "m52", "sender": "Ben"}]'),
        ("assistant", ""),
        ("tool", "ok"),
    ]
    assert [step.outcome for step in episode.steps] == [Outcome.PROGRESS] * 3


def test_a_tasks_system_prompt_replaces_the_configs_for_both_roles():
    planner, critic = Talker(DELETE, "Done."), Talker(SOLVED)
    converse(
        runner_of(system="General."), planner, TASK.model_copy(update={"system": "Special."}), critic=critic
    )
    assert planner.prompts[0][0]["content"] == "Special."
    assert "Special." in critic.prompts[0][0]["content"]
    assert "General." not in str(planner.prompts + critic.prompts)


def test_a_reflection_comes_back_into_the_conversation_and_skipped_calls_get_a_result():
    planner = Talker(
        together(call("delete", email_id="m99"), call("delete", email_id="m41")), SEARCH, DELETE, "Done."
    )
    episode = converse(runner_of(), planner, critic=(critic := Talker(FAILED, SOLVED)))
    assert spoken(planner.prompts[1])[2:] == [
        ("tool", "Error: KeyError: 'm99'"),
        ("tool", "Error: not run, since an earlier call failed"),
        ("user", "Review of your work: wrong argument in the call of delete. To do: search"),
    ]
    assert [attempt.success for attempt in episode.attempts] == [False, True]
    assert '3. delete(email_id="m52") -> ok' in critic.prompts[1][1]["content"]


@pytest.mark.parametrize(
    ("is_cut", "error"), [(False, "could not be read"), (True, "cut off at the token limit")]
)
def test_a_call_that_does_not_parse_is_an_error_that_the_agent_reads(is_cut, error):
    broken = Message(ASSISTANT, calls=[ToolCall("", "", '{"name": "delete", "arguments": {"email_id": "m4')])
    episode = converse(runner_of(strategy="react"), planner := Talker(broken, DELETE, "Done.", cut=is_cut))
    assert episode.steps[0].status is Status.INVALID
    assert error in planner.prompts[1][-1]["content"]
    assert episode.success


def test_a_question_goes_to_the_user_and_not_to_the_critic_unless_something_was_changed():
    episode = converse(runner_of(), Talker(SEARCH, "Which one?"), critic=(critic := Talker(SOLVED)))
    assert (episode.stop, episode.status, critic.prompts) == (Stop.ASKED, "needs input", [])
    assert converse(runner_of(), Talker(DELETE, "Anything else?"), critic=critic).stop is Stop.FINISHED
    assert len(critic.prompts) == 1


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (['answer("Whose email?")'], "Sure. Who sent it?", "Done."),
        (['cannot("no tool")'], "I'm sorry, but I can't print emails.", "Printed."),
        (['search("Ana")', "answer(2)"], "Ana sent 2 emails.", "Ana sent 2 or 3 emails."),
    ],
)
def test_a_question_a_refusal_and_an_answer_in_words_can_be_rewarded(solution, right, wrong):
    runner, task = runner_of(strategy="react"), Task(goal="See to it.", solution=solution)
    assert [converse(runner, Talker(reply), task).success for reply in (right, wrong)] == [True, False]


def test_a_checker_gets_a_bare_value_as_that_value_and_a_refusal_as_cannot():
    answers = []
    runner = runner_of(strategy="react", checker=lambda task, env, answer: answers.append(answer) or False)
    assert converse(runner, Talker("42")).answer == 42
    assert isinstance(converse(runner, Talker("I cannot do that: it is locked")).answer, Cannot)
    assert {42, "it is locked"} <= set(answers)


def test_a_simulated_user_answers_within_the_attempt_and_sees_no_calls():
    task = Task(goal="Delete an email.", user="You want Ben's email gone.", solution=['delete("m52")'])
    planner, user = Talker("Whose?", SEARCH, DELETE, "It is gone."), Talker("Ben's.", "###STOP###")
    critic = Talker(SOLVED)
    episode = converse(runner := runner_of(), planner, task, user=user, critic=critic)
    assert (episode.success, len(episode.attempts)) == (True, 1)
    assert spoken(planner.prompts[1])[1:] == [("assistant", "Whose?"), ("user", "Ben's.")]
    assert "You want" not in str(planner.prompts + critic.prompts)
    assert "m52" not in str(user.prompts)
    assert "said: Whose?\nuser: Ben's.\n1. search" in critic.prompts[0][1]["content"]
    [replayed] = runner.run([RolloutSpec.after(episode)], {})
    assert (replayed.messages, replayed.success) == (episode.messages, True)


def test_a_stored_episode_replays_to_the_same_conversation(tmp_path):
    planner = Talker(call("delete", email_id="m99"), SEARCH, DELETE, "Done.")
    episode = converse(runner := runner_of(), planner, critic=Talker(FAILED, SOLVED))
    write_episodes(tmp_path / "episodes.jsonl", [episode])
    assert '"tools":[' not in (tmp_path / "episodes.jsonl").read_text()
    [replayed] = runner.run([RolloutSpec.after(next(read_episodes(tmp_path / "episodes.jsonl")))], {})
    assert (replayed.messages, replayed.stop) == (episode.messages, Stop.FINISHED)


def test_a_task_may_be_a_conversation_so_far(tmp_path):
    (tmp_path / "tasks.yaml").write_text(
        """
- messages:
    - {role: system, content: Be brief.}
    - {role: user, content: "Any email from Ben?"}
    - {role: assistant, tool_calls: [{id: a, function: {name: search, arguments: '{"sender": "Ben"}'}}]}
    - {role: tool, tool_call_id: a, content: '["m52"]'}
    - {role: assistant, content: One.}
    - {role: user, content: Delete it.}
  solution: ['delete("m52")']
"""
    )
    [task] = read_tasks(str(tmp_path / "tasks.yaml"), "tasks")
    assert converse(runner_of(strategy="react"), planner := Talker(DELETE, "Done."), task).success
    assert planner.prompts[0][0]["content"] == "Be brief."
    assert [text for _, text in spoken(planner.prompts[0])] == [
        "Any email from Ben?",
        "",
        '["m52"]',
        "One.",
        "Delete it.",
    ]


def test_a_users_strategy_from_the_manual_runs_natively(tmp_path):
    (tmp_path / "mine.py").write_text(
        """
async def check_twice(agent):
    plan = await agent.plan()
    while True:
        await agent.execute(plan)
        reflection = await agent.critique()
        if reflection.is_solved and (reflection := await agent.critique()).is_solved:
            return "finished"
        plan = await agent.replan(reflection)
"""
    )
    runner = runner_of(strategy=f"{tmp_path}/mine.py:check_twice")
    episode = converse(runner, Talker("Done.", SEARCH, DELETE, "Done."), critic=Talker(FAILED, SOLVED))
    assert (episode.stop, [attempt.success for attempt in episode.attempts]) == (Stop.FINISHED, [False, True])


@pytest.mark.parametrize("strategy", ["reflexion", "lats"])
def test_memory_and_search_run_natively(strategy):
    planner = Talker(SEARCH, DELETE, "Done.")
    episode = converse(runner_of(strategy=strategy), planner, critic=Talker(SOLVED))
    assert (episode.success, len(planner.prompts), len(episode.steps)) == (True, 3, 3)


def test_a_planner_that_never_stops_is_stopped():
    runner = runner_of(strategy="react", agent={"max_plan_steps": 4, "max_attempts": 1})
    assert converse(runner, Talker(SEARCH)).stop is Stop.LOOPING
    restless = Talker(*(call("search", sender=f"s{number}") for number in range(50)))
    assert (converse(runner, restless).stop, len(restless.prompts)) == (Stop.OUT_OF_ATTEMPTS, 5)


def test_max_turns_ends_the_attempt_after_one_replys_calls():
    planner = Talker(together(DELETE, call("delete", email_id="m41")), SEARCH)
    episode = converse(runner_of(strategy="react", agent={"max_turns": 1}), planner)
    assert (episode.stop, len(episode.steps), len(planner.prompts)) == (Stop.FINISHED, 2, 1)


def test_a_prompt_that_outgrows_the_context_keeps_its_tools_and_goal():
    class Full(Mailbox):
        def search(self, sender: str):
            return [
                {"email_id": f"m{number}", "body": "and so on " * 50 + str(number)} for number in range(9)
            ]

    planner = Talker(SEARCH, "Done.", context=1800)
    converse(runner_of(Full, strategy="react"), planner)
    first, last = planner.prompts
    assert last[:2] == first
    assert all(f'"m{number}"' in last[-1]["content"] for number in range(9))
    converse(runner_of(Full, strategy="react"), roomy := Talker(SEARCH, "Done."))
    assert len(roomy.prompts[-1][-1]["content"]) > 4500


@pytest.mark.parametrize(
    ("plan", "turns"),
    [
        (
            'search("Ana")\ndelete($1[0].email_id)\ndelete($1[1].email_id)',
            [["search"], ["delete", "delete"], []],
        ),
        ('delete("m41")\n...\ndelete("m41")', [["delete"], ["delete"]]),
        ("", [[]]),
    ],
)
def test_a_written_plan_is_played_as_the_conversation_that_would_have_made_it(plan, turns):
    [episode] = runner_of(strategy="react").run([scripted(TASK, plan)], {})
    assert [[made.name for made in turn.message.calls] for turn in episode.turns] == turns
    assert "$" not in str([turn.message for turn in episode.turns])


def test_a_plan_may_stop_to_look_and_go_on():
    planner = Talker('1. search("Ben")\n...\n2. delete("m41")', '2. delete("m52")')
    episode = converse(runner_of(form=Format.PLAN, strategy="plan_solve", system="Be brief."), planner)
    assert (episode.success, len(episode.attempts)) == (True, 1)
    assert '1. search("Ben") -> [{"email_id": "m52"' in planner.prompts[1][1]["content"]
    assert planner.prompts[1][0]["content"].startswith("Be brief.\n")


def test_a_plan_that_keeps_making_the_same_look_is_stopped_as_looping():
    episode = converse(runner_of(form=Format.PLAN, strategy="plan_solve"), Talker('search("Ben")\n...'))
    assert (episode.stop, len(episode.steps)) == ("looping", 3)


def test_a_written_plan_looks_before_an_id_that_only_a_result_shows():
    runner = runner_of(form=Format.PLAN, strategy="plan_solve")
    [episode] = runner.run([scripted(TASK, 'search("Ben")\ndelete("m52")')], {})
    assert [turn.text for turn in episode.turns] == ['1. search("Ben")\n...', '2. delete("m52")']
    assert episode.success
