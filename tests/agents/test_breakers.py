"""In each test the agent has all but endless attempts, and would go on for ever but for one breaker."""

from itertools import count, cycle

import pytest

from misstep.agents.spec import RolloutSpec
from misstep.types.episode import Stop
from scenes import FORGETFUL, RIGHT, SOLVED, Scripted, failed, shop, shop_task

ENDLESS = "agent.max_attempts=1000000000"


class Endless(Scripted):
    def __init__(self, texts):
        super().__init__()
        self.source = iter(texts)

    async def complete(self, requests):
        assert len(self.batches) < 200, "no breaker stopped it"
        self.texts = [next(self.source)]
        return await super().complete(requests)


def fresh_plans():
    return Endless(f"view({number})" for number in count(100))


def run(planner, *overrides, critic=None, task=None, **others):
    policies = {"planner": planner, "critic": critic or Endless(cycle([failed()])), **others}
    return shop(ENDLESS, *overrides).run([RolloutSpec(task or shop_task())], policies)[0]


def test_attempts():
    episode = run(fresh_plans(), "agent.max_attempts=4")
    assert (episode.stop, len(episode.attempts)) == (Stop.OUT_OF_ATTEMPTS, 4)


def test_tokens():
    episode = run(fresh_plans(), "agent.max_tokens=300")
    assert (episode.stop, episode.status) == (Stop.OUT_OF_BUDGET, "partially completed")
    assert episode.cost.tokens - episode.turns[-1].completion_tokens < 300 <= episode.cost.tokens


def test_money():
    episode = run(fresh_plans(), "agent.output_price=2000", "agent.max_cost=0.5")
    assert episode.stop is Stop.OUT_OF_BUDGET
    assert 0.5 <= episode.cost.money == pytest.approx(episode.cost.completion_tokens * 0.002)
    assert episode.cost.money - episode.turns[-1].price < 0.5


def test_time(monkeypatch):
    class Clock:
        monotonic = count().__next__

    monkeypatch.setattr("misstep.agents.transcript.time", Clock)
    episode = run(fresh_plans(), "agent.max_seconds=10")
    assert (episode.stop, episode.reason) == (Stop.OUT_OF_BUDGET, "not solved in 10 seconds")


def test_two_attempts_alike_even_with_another_between():
    episode = run(Endless(cycle(["view(100)", "view(101)"])))
    assert (episode.stop, len(episode.attempts)) == (Stop.LOOPING, 3)


def test_one_call_over_and_over_in_react():
    episode = run(Endless(cycle(['find_order("Ana")'])), "strategy=react", "agent.max_plan_steps=1000000")
    assert (episode.stop, len(episode.steps)) == (Stop.LOOPING, 3)


@pytest.mark.parametrize(
    ("loop", "limit", "stop"),
    [
        ("await agent.execute(plan)", "agent.max_attempts=3", Stop.OUT_OF_ATTEMPTS),
        ("await agent.plan()", ENDLESS, Stop.LOOPING),
    ],
)
def test_a_users_strategy_that_never_returns(tmp_path, loop, limit, stop):
    source = f"async def spin(agent):\n    plan = await agent.plan()\n    for _ in range(150): {loop}\n"
    (tmp_path / "spin.py").write_text(source)
    assert run(fresh_plans(), limit, f"strategy={tmp_path}/spin.py:spin").stop is stop


def test_a_task_of_low_value_gets_no_reflection():
    task = shop_task().model_copy(update={"tags": ["low_value"]})
    episode = run(Scripted(FORGETFUL), task=task)
    assert (episode.stop, episode.reflections, episode.cost.model_calls) == (Stop.FINISHED, [], 1)


def test_an_impossible_task_is_declined_with_the_reason():
    critic = Scripted(failed("give_up", "it has shipped", "impossible"))
    episode = run(fresh_plans(), critic=critic)
    assert (episode.status, episode.reason) == ("cannot complete", "it has shipped")


def test_at_a_limit_the_best_attempt_is_returned_and_not_the_last():
    class Doubting(Scripted):
        async def complete(self, requests):
            [turn] = await super().complete(requests)
            turn.logprobs = [-0.6 if len(self.batches) == 2 else -0.01] * len(turn.ids)
            return [turn]

    planner = Endless(f"answer({number})" for number in count(1))
    episode = run(planner, "agent.max_attempts=3", critic=Doubting(failed()))
    assert (episode.status, episode.answer) == ("partially completed", 2)


def test_a_stuck_agent_hands_over_to_a_person_and_goes_on_with_their_answer():
    planner, person = Scripted("view(9)", "view(9)", RIGHT), Scripted("it goes to Rome")
    episode = run(planner, critic=Scripted(failed(), failed(), SOLVED), person=person)
    assert "Stuck: two attempts made the same calls" in person.prompts[0]
    assert planner.prompts[2].endswith("it goes to Rome")
    assert (episode.success, episode.cost.model_calls) == (True, 6)


def test_a_person_who_says_nothing_ends_it():
    assert run(Scripted("view(9)"), person=Scripted("")).stop is Stop.LOOPING
