import asyncio
import sqlite3
from typing import ClassVar

import pytest

from misstep import Task, tool
from misstep.agents.spec import RolloutSpec
from misstep.agents.strategies import STRATEGIES
from misstep.algorithms.advantages import plan_advantages
from misstep.algorithms.examples import Examples
from misstep.checks.audit import audit
from misstep.checks.tasks import check
from misstep.core.errors import UserError
from misstep.rollouts.rescore import rescore
from misstep.types.episode import Stop
from scenes import FORGETFUL, OPEN, RIGHT, SOLVED, Scripted, failed, runner_for, shop, shop_task

STEPS = [f"thought: go on\n{line}" for line in RIGHT.split("\n")]
DONE = "thought: finish"


def run(runner, planner, critic=None, task=None, **job):
    policies = {"planner": planner} | ({"critic": critic} if critic else {})
    return runner.run([RolloutSpec(task or shop_task(), **job)], policies)[0]


def test_react_sees_each_result_before_it_chooses_the_next_call():
    planner = Scripted(*STEPS, DONE)
    episode = run(shop("strategy=react"), planner)
    assert (episode.success, episode.status, len(episode.attempts)) == (True, "completed", 1)
    assert planner.prompts[1].endswith('1. find_order("Ana") -> 3')
    assert episode.cost.model_calls == 5


def test_react_runs_one_call_a_turn_and_goes_on_after_an_error():
    planner = Scripted(RIGHT, STEPS[2], STEPS[1], STEPS[2], STEPS[3], DONE)
    episode = run(shop("strategy=react"), planner)
    assert planner.prompts[2].endswith("error: locked; unlock first")
    assert (episode.success, [step.attempt for step in episode.steps]) == (True, [0, 0, 1, 1, 1])


def test_react_is_taught_a_solution_call_by_call_with_the_milestone_as_its_thought():
    examples = Examples(shop("strategy=react")).plan(shop_task(solution=RIGHT))
    thoughts = [*["add mug"] * 3, "ship Rome"]
    lines = [f"thought: {aim}\n{line}" for aim, line in zip(thoughts, RIGHT.split("\n"), strict=True)]
    assert [example.text for example in examples] == [*lines, DONE]
    assert examples[2].prompt[1]["content"].endswith("2. unlock($1) -> ok")


def test_react_gets_the_most_credit_and_blame_at_the_turn_where_its_samples_part():
    runner = shop("strategy=react")
    group = [run(runner, Scripted(*texts, DONE), max_turns=1) for texts in (STEPS, STEPS[:3])]
    ranked = sorted(plan_advantages(group, 0, runner.rubric), key=lambda member: member.advantages[0])
    assert (ranked[0].turn.text, ranked[-1].turn.text) == (DONE, STEPS[3])


class Flaky:
    def reset(self):
        self._tries, self.sent = 0, 0

    @tool(read_only=True)
    def fetch(self):
        self._tries += 1
        if self._tries == 1:
            raise ValueError("busy")
        return {"total": 5}

    def send(self):
        self.sent += 1
        raise ValueError("half sent")


def test_rewoo_retries_a_node_and_the_solver_answers_from_the_evidence_without_the_tools():
    planner = Scripted("fetch()", "answer($1.total)")
    episode = run(runner_for(Flaky, "strategy=rewoo"), planner, task=Task(goal="g", answer=5))
    assert (episode.success, episode.answer, episode.steps[0].tries) == (True, 5, 2)
    assert [turn.role for turn in episode.turns] == ["planner", "solver"]
    assert '{"total": 5}' in planner.prompts[1]
    assert "send" not in planner.prompts[1]


def test_rewoo_never_retries_a_side_effect_and_its_solver_cannot_call_tools():
    runner = runner_for(Flaky, "strategy=rewoo", checker=lambda task, env, answer: env.sent == 1)
    episode = run(runner, Scripted("send()"), task=Task(goal="g"))
    assert (episode.success, episode.status, episode.cost.tool_calls) == (True, "partially completed", 1)


def test_rewoo_is_taught_to_leave_the_answer_to_the_solver():
    task = Task(goal="g", solution=["fetch()"], answer=5)
    examples = Examples(runner_for(Flaky, "strategy=rewoo")).plan(task)
    assert [example.text for example in examples] == ["1. fetch()", "answer(5)"]


def test_lats_tries_plans_on_copies_and_runs_only_the_best_for_real():
    harmful = OPEN + "3. cancel($1)"
    planner, critic = Scripted(harmful, RIGHT), Scripted(failed("give_up"), SOLVED)
    episode = run(shop("strategy=lats"), planner, critic)
    assert (episode.success, [turn.text for turn in episode.turns]) == (True, [RIGHT, SOLVED])
    assert episode.cost.model_calls == 4 == len(planner.prompts + critic.prompts)
    assert [batch[0].temperature for batch in planner.batches] == [0, 1]


def test_lats_goes_deeper_where_the_critic_sees_progress():
    planner = Scripted(FORGETFUL, '4. ship($1, "Rome")')
    episode = run(shop("strategy=lats"), planner, Scripted(failed(), SOLVED))
    assert (episode.success, len(episode.attempts)) == (True, 2)


def test_lats_does_not_trust_a_verdict_on_a_copy_once_the_real_tools_answer_otherwise():
    critic = Scripted(SOLVED, failed("give_up"))
    episode = run(shop("strategy=lats", "faults.lasting=1"), Scripted(RIGHT), critic, faults="on")
    assert episode.stop is Stop.GAVE_UP
    assert "switched off" in critic.prompts[1]


def test_lats_stops_at_its_number_of_nodes():
    planner = Scripted(*(f"view({number})" for number in range(99)))
    run(shop("strategy=lats", "agent.search_nodes=5"), planner, Scripted(failed()))
    assert 5 <= len(planner.prompts) <= 5 + 2


class Database:
    def reset(self, **_):
        self._connection = sqlite3.connect(":memory:")

    def ping(self):
        pass


def test_lats_refuses_an_environment_that_cannot_be_copied():
    with pytest.raises(UserError, match=r"Database cannot be copied.*__deepcopy__"):
        check(runner_for(Database, "strategy=lats"))


def test_lats_refuses_a_copy_that_shares_state_with_its_original():
    runner = shop("strategy=lats")

    class Shared(runner.environments.factory):
        def __deepcopy__(self, memo):
            return self

    with pytest.raises(UserError, match="changed the original"):
        check(runner_for(Shared, "strategy=lats"))


def test_reflexion_advises_a_goal_of_a_known_kind_and_plans_any_other_as_reflect_does():
    runner = shop("strategy=reflexion")
    runner.memory.remember([run(runner, Scripted(FORGETFUL), Scripted(failed()))])

    def first_prompt(runner, goal):
        task = shop_task().model_copy(update={"goal": goal})
        run(runner, planner := Scripted(RIGHT), Scripted(SOLVED), task)
        return planner.prompts[0]

    alike, other = "I'm Ben: add a hat and ship it to Oslo.", "Ana wants a mug shipped to Rome"
    assert first_prompt(runner, alike).endswith("missing_step: add hat, ship Oslo")
    assert first_prompt(runner, other) == first_prompt(shop(), other)


def test_a_planner_of_version_1_is_shown_the_lessons_of_earlier_attempts_and_of_other_tasks():
    runner = shop("strategy=reflexion", "format=plan-v1")
    earlier = run(runner, Scripted(FORGETFUL), Scripted(failed(advice="mind the city")))
    runner.memory.remember([earlier])
    task = shop_task().model_copy(update={"goal": "Ana wants a mug shipped to Rome"})
    planner = Scripted("view(1)", "view(2)", "view(3)")
    run(runner, planner, Scripted(failed(advice="first"), failed(advice="second")), task)
    assert f"lesson: {earlier.task.goal} -> missing_step: mind the city\n" in planner.prompts[0]
    assert "lesson: missing_step: first" in planner.prompts[2]
    assert planner.prompts[2].endswith("missing_step: second")
    assert run(runner, Scripted(RIGHT), Scripted(SOLVED)).lessons == []  # Its own would give it away.


def test_a_draft_with_no_tools_is_reviewed_against_the_criteria_and_revised():
    runner = shop("env=none", "agent.critic_criteria=[It names the city.]")
    runner.checker = lambda task, env, answer: "Rome" in str(answer)
    critic = Scripted(failed(), SOLVED)
    episode = run(runner, Scripted('answer("Hello")', 'answer("Hello, Rome")'), critic, Task(goal="Greet"))
    assert (episode.success, episode.answer) == (True, "Hello, Rome")
    assert "- It names the city." in critic.prompts[0]
    assert 'answer("Hello")' in critic.prompts[0]


def test_each_milestone_is_planned_alone_and_checked_before_the_next():
    check(runner := shop("agent.milestones=true"))  # It finds `unlock` to be routine.
    planner = Scripted(OPEN, '3. add($1, "mug")', '1. find_order("Ana")\n2. ship($1, "Rome")')
    critic = Scripted("add mug; ship Rome", failed(advice="add mug"), SOLVED)
    episode = run(runner, planner, critic)
    assert (episode.success, [a.milestone for a in episode.attempts]) == (True, ["add mug", "add mug", ""])
    assert planner.prompts[2].endswith("(no steps)\nmissing_step: ship Rome")
    assert critic.prompts[2].endswith("draft evidence: add mug: 3")
    [replayed] = rescore([episode], runner.config, replay=True)
    assert replayed == episode


def test_a_milestone_that_fails_stops_the_rest():
    planner = Scripted("view(1)", "view(2)", "view(5)")
    episode = run(shop("agent.milestones=true"), planner, Scripted("add mug; ship Rome", failed()))
    assert episode.status == "partially completed"
    assert {attempt.milestone for attempt in episode.attempts} == {"add mug"}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_passes_the_audit_and_replays_from_its_record(strategy):
    runner = shop(f"strategy={strategy}")
    runner.splits.train[:] = [task for task in runner.splits.train if task.solution][:2]
    assert (found := audit(runner)).matches and not found.problems
    planner = Scripted(*{"react": [*STEPS, DONE], "rewoo": [RIGHT, ""]}.get(strategy, [RIGHT]))
    episode = run(runner, planner, Scripted(SOLVED))
    assert episode.success
    assert rescore([episode], runner.config, replay=True) == [episode]


def own(tmp_path, body):
    (tmp_path / "mine.py").write_text(f"async def mine(agent):\n    {body}\n")
    return f"strategy={tmp_path}/mine.py:mine"


def test_a_users_strategy_is_run_graded_and_taught_like_any_other(tmp_path):
    body = "await agent.execute(await agent.plan())\n    return 'finished'\nmine.critic = False"
    runner = shop(own(tmp_path, body))
    assert runner.roles == ("planner",)
    assert run(runner, Scripted(RIGHT)).success
    assert [example.text for example in Examples(runner).plan(shop_task(solution=RIGHT))] == [RIGHT]


@pytest.mark.parametrize(
    ("body", "message"),
    [("1 / 0", r"mine.py:2: `strategy` raised ZeroDivisionError"), ("pass", "returned None. Return one of")],
)
def test_a_mistake_in_a_users_strategy_is_pointed_at(tmp_path, body, message):
    with pytest.raises(UserError, match=message):
        run(shop(own(tmp_path, body)), Scripted(RIGHT))


def test_a_stored_episode_cannot_make_code_run(tmp_path):
    episode = run(shop(), Scripted(RIGHT), Scripted(SOLVED))
    (tmp_path / "trap.py").write_text("raise SystemExit('ran')")
    episode.strategy = f"{tmp_path}/trap.py:go"
    assert rescore([episode], shop().config, replay=True)[0].success


def test_independent_reads_of_a_rewoo_plan_overlap():
    class Slow:
        running: ClassVar = []

        @tool(read_only=True)
        async def read(self, page: int):
            self.running.append(page)
            while len(self.running) < 3:  # It would time out if the calls took turns.
                await asyncio.sleep(0.001)

    runner = runner_for(Slow, "strategy=rewoo", "agent.tool_timeout=5")
    episode = run(runner, Scripted("read(1)\nread(2)\nread(3)", ""), task=Task(goal="g", answer=1))
    assert [(step.ok, step.tries) for step in episode.steps] == [(True, 1)] * 3
