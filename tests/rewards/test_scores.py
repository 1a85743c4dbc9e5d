import pytest

from misstep import Task
from misstep.agents.spec import RolloutSpec
from misstep.algorithms.advantages import plan_advantages
from misstep.rewards.answer_matching import same_answer
from misstep.rollouts.metrics import measure
from misstep.types.answers import answer_from, words_for
from misstep.types.episode import Outcome, Stop
from misstep.types.settings import Format
from misstep.types.task import Cannot
from talk import DELETE, SEARCH, TASK, Talker, call, converse, runner_of, together

CLIMB = Task(goal="Climb.")


class Ladder:
    def reset(self):
        self.height, self.done = 0.0, False

    def climb(self, by: float):
        self.height += by

    def jump(self):
        self.done = True

    def get_reward(self):
        return self.height


def test_a_score_counts_as_it_is_and_passes_at_the_configured_mark():
    strict, lenient = (runner_of(Ladder, strategy="react", pass_score=mark) for mark in (1, 0.9))
    high, low = (converse(strict, Talker(call("climb", by=by), "Done."), CLIMB) for by in (0.95, 0.25))
    assert (high.score, high.success, high.attempts[0].rewards["planner"]["success"].score) == (
        0.95,
        False,
        0.95,
    )
    assert measure([high, low])["score"] == pytest.approx(0.6)
    better, _, worse, _ = plan_advantages([high, low], 0, strict.rubric)
    assert better.advantages[0] > 0 > worse.advantages[0]
    assert converse(lenient, Talker(call("climb", by=0.95), "Done."), CLIMB).success


def test_a_step_that_raises_the_score_is_progress_and_one_that_lowers_it_is_harm():
    planner = Talker(call("climb", by=0.5), call("climb", by=-0.25), "Done.")
    episode = converse(runner_of(Ladder, strategy="react"), planner, CLIMB)
    assert [step.outcome for step in episode.steps[:2]] == [Outcome.PROGRESS, Outcome.HARMFUL]


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (Format.NATIVE, together(call("climb", by=0.5), call("jump"), call("climb", by=0.5))),
        (Format.PLAN, "climb(0.5)\njump()\nclimb(0.5)"),
    ],
)
def test_an_environment_that_is_done_ends_the_episode(form, reply):
    planner, critic = Talker(reply), Talker("unused")
    episode = converse(runner := runner_of(Ladder, form), planner, CLIMB, critic=critic)
    assert (episode.stop, episode.score, len(planner.prompts), critic.prompts) == (Stop.ENDED, 0.5, 1, [])
    assert runner.run([RolloutSpec.after(episode)], {})[0].stop is Stop.ENDED


def test_only_the_turn_at_which_two_rollouts_part_gets_step_credit():
    runner = runner_of(strategy="react")
    group = [
        converse(runner, Talker(SEARCH, last, "Done."), TASK)
        for last in (DELETE, call("delete", email_id="m41"))
    ]
    search, delete, _, same_search, mistake, _ = (
        c.advantages[0] for c in plan_advantages(group, 0, runner.rubric)
    )
    assert (search, same_search) == pytest.approx((0.5, -0.5))
    assert (delete, mistake) == pytest.approx((1.0, -1.0))


@pytest.mark.parametrize(
    "answer", [3, 2.5, True, [1, "a"], {"a": 1}, "Rome", "90210", "true", "I cannot say"]
)
def test_the_taught_words_read_back_as_the_answer(answer):
    read = answer_from(words_for(answer))
    assert read == answer
    assert isinstance(read, type(answer))
    assert not isinstance(read, Cannot)


@pytest.mark.parametrize(
    ("reply", "expected", "is_same"),
    [
        ("Order 7 comes to $1,500.00.", 1500, True),
        ("It is 15.", 1500, False),
        ("Either 1500 or 1600.", 1500, False),
        ("It was shipped to Rome.", "rome", True),
        ("It was not shipped to Rome.", "Rome", False),
        ("Rome or Oslo.", "Rome", False),
        ("It is lent. Anything else?", "Which book?", False),
        ("I need a title. Which book is it?", "Which book?", True),
        ("It is Rome. Actually it is not Rome.", "Rome", False),
        ("You have 3 books, and no fines.", 3, True),
        ("Order No. 12345.", 12345, True),
        ("It weighs 5kg.", 5, True),
        ("3.0", "3", True),
        ("No problem, it is here.", False, False),
        ("Ana has 5 and Ben has 3.", {"Ana": 3, "Ben": 5}, False),
        ("Was it Rome?", "Rome", False),
        ("It went to Romeo.", "Rome", False),
        ("Ana and Ben have it.", ["Ben", "Ana"], True),
        ("Ana has it.", ["Ben", "Ana"], False),
        ("No, it has not.", False, True),
        ("No, it has not.", True, False),
    ],
)
def test_a_reply_in_words_must_state_the_answer(reply, expected, is_same):
    assert same_answer(answer_from(reply), expected, goal="What of order 7?", may_ask=True) is is_same


def test_an_answer_that_happens_to_end_in_a_question_mark_must_still_be_given():
    task, runner = Task(goal="Name the book.", answer="Who Moved My Cheese?"), runner_of(strategy="react")
    assert [converse(runner, Talker(reply), task).success for reply in (task.answer, "Which one?")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("reason", ["", "it has shipped", "which order? none given"])
def test_a_taught_refusal_reads_back_as_one(reason):
    read = answer_from(words_for(Cannot(reason)))
    assert (type(read), read) == (Cannot, reason)
