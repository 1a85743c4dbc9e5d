import asyncio

from misstep import Task
from misstep.agents.spec import RolloutSpec
from misstep.types.protocols import Unavailable
from scenes import SOLVED, Scripted, failed, runner_for, turn


class Slow:
    def reset(self, name):
        self._name = name

    async def whoami(self):
        await asyncio.sleep(0.01 * (self._name % 3))
        return f"episode-{self._name}"


JOBS = [RolloutSpec(Task(goal=f"episode-{n}", setup={"name": n}, answer=1), key=str(n)) for n in range(6)]


def test_model_calls_are_batched_however_long_tools_take():
    critic = Scripted(SOLVED)
    runner_for(Slow, "runtime.concurrency=4").run(JOBS, {"planner": Scripted("whoami()"), "critic": critic})
    assert [len(batch) for batch in critic.batches] == [4, 2]


def test_episodes_that_finish_at_different_times_never_see_each_others_history():
    class Picky(Scripted):
        async def complete(self, requests):
            odd = [int(request.prompt[1]["content"][8]) % 2 for request in requests]
            return [
                turn("critic", failed() if o else SOLVED, r.prompt)
                for r, o in zip(requests, odd, strict=True)
            ]

    episodes = runner_for(Slow).run(JOBS, {"planner": Scripted("whoami()"), "critic": Picky()})
    assert [len(episode.attempts) for episode in episodes] == [1, 2] * 3
    for number, episode in enumerate(episodes):
        text = "".join(message["content"] for turn in episode.turns for message in turn.prompt)
        assert text.count("episode-") == text.count(f"episode-{number}") > 1


def test_a_backend_that_is_down_leaves_episodes_out_unscored():
    class Down(Scripted):
        async def complete(self, requests):
            raise Unavailable("connection refused")

    episodes = runner_for(Slow).run(JOBS, {"planner": Scripted("whoami()"), "critic": Down()})
    assert {(episode.excluded, episode.success) for episode in episodes} == {("connection refused", None)}
