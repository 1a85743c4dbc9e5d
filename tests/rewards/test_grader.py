import pytest

from misstep import Task, tool
from scenes import play, runner_for


class Notes:
    def reset(self):
        self.notes, self.locked = {}, False

    @tool(read_only=True)
    def count(self):
        return {"n": len(self.notes)}

    def write(self, key, text):
        self.notes[key] = text

    def erase(self, key):
        del self.notes[key]

    def call(self):
        raise ConnectionError("refused")


TASK = Task(goal="g", solution=['write("a", "x")', 'write("b", "y")', "count()", "answer($3.n)"])


@pytest.mark.parametrize(
    ("plan", "solved"),
    [
        ('write("b", "y")\nwrite(key="a", text="x")\nanswer("2")', True),
        ('write("c", "z")\nerase("c")\nwrite("a", "x")\nwrite("b", "y")\nanswer(2.0)', True),
        ('write("a", "x")\nwrite("b", "y")\nanswer(3)', False),
        ('write("a", "x")\nwrite("b", "y")', False),
        ('write("a", "x")\nwrite("b", "y")\nwrite("c", "z")\nanswer(2)', False),
        ('cannot("no")', False),
    ],
)
def test_any_way_to_the_solutions_end_state_and_answer_counts(plan, solved):
    assert play(runner_for(Notes), TASK, plan).success is solved


def test_the_solutions_steps_give_the_checklist():
    truth = play(runner_for(Notes), TASK, 'write("b", "y")\nwrite("c", "x")').attempts[0].truth
    assert str(truth).split("\n")[:4] == [
        "evidence: write a x: missing; write b y: 1; no other change: missing; answer: missing",
        "verdict: failed",
        "step: 2",
        "cause: wrong_argument",
    ]


def test_doing_nothing_does_not_solve_a_task_whose_solution_only_reads():
    task = Task(goal="g", solution=["count()"])
    assert [play(runner_for(Notes), task, plan).success for plan in ("", "count()")] == [False, True]


def test_the_checker_outranks_get_reward_which_outranks_the_solution():
    class Rewarded(Notes):
        def get_reward(self):
            return 1.0 if "c" in self.notes else 0.5

    async def checker(task, env, answer):
        return "d" in env.notes

    plans = ['write("c", 1)', 'write("d", 1)', "\n".join(TASK.solution)]
    assert [play(runner_for(Rewarded), TASK, plan).success for plan in plans] == [True, False, False]
    assert [play(runner_for(Rewarded, checker=checker), TASK, p).success for p in plans] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("verdict", [None, float("nan"), "yes", {}])
def test_a_checker_with_no_verdict_leaves_the_episode_out(verdict):
    episode = play(runner_for(Notes, checker=lambda *_: verdict), TASK, "count()")
    assert episode.success is None
    assert "the checker returned" in episode.excluded


def test_an_episode_that_failed_because_a_tool_is_down_is_left_out():
    assert play(runner_for(Notes), TASK, "call()").excluded == "`call` is down: refused"
