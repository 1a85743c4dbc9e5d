"""Going on from part of a conversation: a failure's, to find its wrong step, or a solution's."""

import math
from collections import Counter

from misstep import Task, tool
from misstep.agents.spec import RolloutSpec
from misstep.algorithms.curriculum import Curriculum
from misstep.algorithms.examples import Examples
from misstep.algorithms.expert_iteration import expert_samples
from misstep.algorithms.forks import forks_of
from misstep.algorithms.groups import roll_out
from misstep.algorithms.solution_search import SolutionSearch
from misstep.data.tasks import Splits
from talk import Talker, call, runner_of

WAY = ["north", "east", "south"]
TASK = Task(goal="Find the way out.")


class Maze:
    def reset(self):
        self._note = (walked := []).append  # No state that misstep could read.
        self._is_out = lambda: walked == WAY

    @tool(idempotent=True)
    def go(self, way: str) -> str:
        """Walk on."""
        self._note(way)
        return f"You went {way}."


def maze(**train):
    settings = {"tasks_per_step": 1, "num_generations": 2, "critic_groups": 0, "max_edits": 0} | train
    runner = runner_of(
        Maze, checker=lambda task, env, answer: env._is_out(), strategy="react", train=settings
    )
    runner.splits = Splits([TASK], [], [], 1)
    return runner


class Walker(Talker):
    """Each sample takes the next of these routes, from wherever its conversation has come to."""

    def __init__(self, *routes):
        super().__init__()
        self.routes, self.count = routes, 0

    def _turn(self, request):
        done = sum(entry["role"] == "tool" for entry in request.prompt)
        route, self.count = self.routes[self.count % len(self.routes)], self.count + 1
        self.replies = [call("go", way=route[done]) if done < len(route) else "Out."]
        return super()._turn(request)


def walked(runner, route, *chances):
    """Return an attempt whose turns had these probabilities."""
    [episode] = runner.run([RolloutSpec(TASK, "a", max_turns=1)], {"planner": Walker(route)})
    for turn, chance in zip(episode.turns, chances, strict=True):
        turn.logprobs = [math.log(chance)]
    return episode


def places(group):
    return Counter(len(spec.script) for spec in forks_of(group, 200, "key"))


def test_a_fork_that_succeeds_names_the_first_wrong_step():
    runner, warm = maze(), Walker(WAY)
    group = [walked(runner, ["north", "east", "west"], 1, 1, 0.6, 1)]
    assert group[0].attempts[0].truth.step is None
    search = SolutionSearch(Examples(runner), lambda specs: runner.run(specs, {"planner": warm}))
    [solved] = search.solutions([group], "key")
    assert min(sum(entry["role"] == "tool" for entry in prompt) for prompt in warm.prompts) == 2
    truth = search.labelled(group, solved)[0].attempts[0].truth
    assert (truth.step, truth.cause) == (3, "wrong_argument")
    assert "go south" in truth.advice


def test_forks_go_where_most_is_left_untried():
    runner = maze()
    first = walked(runner, ["up", "east", "west"], 0.5, 1, 0.9, 1)
    assert places([first])[0] > 160
    assert places([first, walked(runner, ["down"], 0.5, 1)]).most_common(1)[0][0] == 2


def test_a_fork_draws_again_until_it_takes_a_new_step():
    runner = maze()
    [spec] = forks_of([walked(runner, ["north", "east", "west"], 1, 1, 0.1, 1)], 1, "key")
    stubborn = Talker(*[call("go", way="west")] * 3, call("go", way="south"), "Out.")
    [episode] = runner.run([spec], {"planner": stubborn})
    assert ([step.arguments["way"] for step in episode.steps[:3]], episode.success) == (WAY, True)


def test_forks_keep_the_progress_of_the_attempt_that_got_furthest():
    class Scored(Maze):
        def reset(self):
            self._note = (walked := []).append
            self.get_reward = lambda: sum(one == other for one, other in zip(walked, WAY, strict=False)) / 3

    runner = runner_of(Scored, strategy="react")
    group = [walked(runner, ["north", "east", "west"], 0.3, 0.3, 0.9, 1), walked(runner, ["up"], 0.1, 1)]
    assert min(places(group)) == 2


def test_a_plan_that_was_written_whole_is_not_forked():
    assert not forks_of([walked(maze(), [], 0.5)], 2, "key")


def test_a_success_is_taught_as_it_was_played_with_a_look_at_each_result():
    runner = maze()
    played = runner.run([RolloutSpec(TASK, "a", max_turns=1)], {"planner": Walker(WAY)})
    examples = Examples(runner)
    taught = examples.plan(examples.solved_by(TASK, played))
    assert [len(example.message.calls) for example in taught] == [1, 1, 1, 0]


def test_a_call_that_every_attempt_made_at_the_wrong_time_is_still_taught():
    task = TASK.model_copy(update={"solution": ['go("north")', "...", 'go("east")', "...", 'go("south")']})
    runner = maze(failure_lessons=0)
    group = runner.run([RolloutSpec(task, "a", max_turns=1)], {"planner": Walker(["north", "south", "east"])})
    taught = expert_samples([group], [task], Examples(runner), "key")["planner"]
    assert [made.arguments["way"] for example in taught for made in example.message.calls] == WAY[1:]


def test_a_group_that_all_fails_starts_again_halfway_along_the_solution():
    task = TASK.model_copy(update={"solution": ['go("north")', "...", 'go("east")', "...", 'go("south")']})

    def step(**train):
        runner, planner = maze(**train), Walker(["up", "east", "south"], ["up", "west", "south"])
        search = SolutionSearch(Examples(runner))
        return roll_out(
            1,
            [task],
            Curriculum(),
            search,
            lambda specs: runner.run(specs, {"planner": planner}),
            lambda f: f(),
        )

    rollouts = step()
    assert not any(episode.success for episode in rollouts.first)
    assert sorted(episode.success for episode in rollouts.continued) == [False, True]
    given = [member for member in rollouts.groups["planner"][-1] if not member.turn.continues]
    assert [(member.turn.message.calls[0].arguments, member.advantages) for member in given] == [
        ({"way": "north"}, [])
    ] * 2
    assert not step(resamples=0).continued
