import pytest

from misstep import Task
from misstep.checks.audit import audit
from misstep.data.tasks import Splits, first_few
from misstep.types.settings import Format
from scenes import ROOT, runner_for, shop
from talk import runner_of

REWARDS = """
def errors(episode, attempt):
    return -sum(not step.ok for step in episode.steps_of(attempt))

def calls(episode, attempt):
    return sum(step.ok for step in episode.steps_of(attempt))

def comeback(episode, attempt):
    return 2 * (len(episode.attempts) > 1 and episode.attempts[-1].success)

def agreeable(episode, attempt):
    return 5 * episode.reflection_on(attempt).is_solved

def cautious(episode, attempt):
    return episode.reflection_on(attempt).next == "escalate"

def lenient(task, env, answer):
    return True
"""


@pytest.fixture
def rewards(tmp_path, monkeypatch):
    monkeypatch.setattr("misstep.checks.audit.TASKS", 3)
    monkeypatch.setattr("misstep.checks.audit.SAMPLE", 8)
    (tmp_path / "mine.py").write_text(REWARDS)
    return tmp_path / "mine.py"


@pytest.mark.slow
def test_every_cheat_is_played_and_loses_under_the_shipped_rewards():
    found = audit(shop())
    assert found.problems == []
    assert found.played.keys() >= {
        "doing nothing",
        "quitting early",
        "repeating a step",
        "padding with reads",
        "claiming false success",
        "always escalating",
        "failing on purpose, then repairing",
    }


@pytest.mark.slow
def test_check_fails_a_charge_for_each_error_since_it_favours_quitting(cli, rewards):
    reward = [f"rewards.errors.function={rewards}:errors", "rewards.errors.weight=0.05"]
    error = cli("check", ROOT / "configs/quickstart.yaml", *reward)["error"]
    assert "Quitting early beats an honest try that ends in an error" in error
    assert "`rewards.errors` pays for it" in error


@pytest.mark.parametrize(
    ("name", "role", "problem"),
    [
        ("calls", "planner", "Padding with reads beats"),
        ("calls", "planner", "Repeating a step beats"),
        ("comeback", "planner", "Failing on purpose, then repairing beats"),
        ("agreeable", "critic", "Claiming false success beats"),
        ("cautious", "critic", "Always escalating beats"),
    ],
)
def test_a_reward_that_pays_for_a_cheat_is_named(rewards, name, role, problem):
    found = audit(shop(f"rewards.{name}.function={rewards}:{name}", f"rewards.{name}.role={role}"))
    assert [line for line in found.problems if line.startswith(problem) and f"rewards.{name}" in line]


def test_a_tie_fails_too(rewards):
    assert any("Repeating a step ties with" in line for line in audit(shop("rewards.steps=0")).problems)


def test_a_checker_that_passes_doing_nothing_fails(rewards):
    [problem] = audit(shop(f"checker={rewards}:lenient")).problems
    assert problem.startswith("Doing nothing solves 8 of 8")


def test_a_few_tasks_that_need_no_change_pass_though_the_sample_begins_with_them(rewards):
    runner = runner_of()
    tasks = [Task(id=str(number), goal="Delete m41.", solution='delete("m41")') for number in range(8)]
    idle = {task.id for task in first_few(tasks, 3)}
    runner.splits = Splits(tasks, [], [], 1)
    runner.checker = lambda task, env, answer: task.id in idle or "m41" not in env.emails
    found = audit(runner)
    assert (len(found.solved_by_nothing), found.tasks) == (3, 3)
    assert not any("Doing nothing solves" in problem for problem in found.problems)


def test_tasks_whose_right_answer_is_to_decline_are_exempt():
    runner = shop()
    runner.splits.train[:] = [t for t in runner.splits.train if t.solution and "impossible" in t.tags]
    assert runner.splits.train
    assert (audit(runner).tasks, audit(runner).problems) == (0, [])


def test_a_solution_that_makes_one_call_twice_passes_and_a_gameable_score_is_blamed_on_the_grade():
    class Gate:
        def reset(self):
            self.log, self.pushes = [], 0

        def set(self, to: str):
            self.log += [to] * (self.log[-1:] != [to])

        def push(self):
            self.pushes += 1

    def audited(solution, checker=None):
        runner = runner_for(Gate, "pass_score=0.5", checker=checker)
        runner.splits = Splits([Task(goal="g", solution=solution)], [], [], 1)
        return audit(runner).problems

    assert audited('set("open"); set("shut"); set("open")') == []
    [problem] = audited("push()", lambda task, env, answer: env.pushes / 2)
    assert "Repeating a step beats the solution" in problem and "graded 1, against 0.5" in problem


def test_a_repeat_after_the_environment_has_ended_is_no_tie():
    class Race:
        def reset(self):
            self.place, self.done = "start", False

        def go(self, to: str):
            self.place, self.done = to, to == "finish"

    runner = runner_for(Race)
    runner.splits = Splits([Task(goal="g", solution='go("bend"); go("finish")')], [], [], 1)
    found = audit(runner)
    assert (found.problems, found.played["repeating a step"]) == ([], 1)


def test_quitting_early_loses_where_the_agent_has_only_one_reply():
    runner = runner_of(strategy="react", agent={"max_turns": 1})
    runner.splits = Splits(
        [Task(goal="Delete m41 and m52.", solution='delete("m41"); delete("m52")')], [], [], 1
    )
    assert (audit(runner).problems, audit(runner).played["quitting early"]) == ([], 2)


def test_an_answer_that_the_goal_gives_away_earns_nothing_without_the_work():
    runner = runner_of(form=Format.PLAN)
    runner.splits = Splits(
        [Task(goal='Delete m41. Say "done".', solution='delete("m41")', answer="done")], [], [], 1
    )
    assert audit(runner).problems == []
