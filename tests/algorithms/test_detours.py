"""What is taught from a success of several turns: its looks, and not its wandering."""

import pytest

from misstep import Task, tool
from misstep.agents.spec import RolloutSpec, scripted
from misstep.algorithms.examples import Examples
from misstep.algorithms.expert_iteration import expert_samples
from misstep.algorithms.solution_search import SolutionSearch
from misstep.data.tasks import Splits
from misstep.types.settings import Format
from scenes import Scripted
from talk import Talker, call, runner_of

TASK = Task(goal="Say the word in the vault. You are in the hall.")
DOORS = {
    "hall": {"north": "stairs", "east": "shed", "west": "study"},
    "stairs": {"north": "vault", "south": "hall"},
    "shed": {"west": "hall", "east": "yard"},
    "yard": {"west": "shed"},
    "study": {"east": "hall"},
}
DIRECT = ["north", "north", "say please"]


class House:
    def reset(self):
        self._room, self._is_open = "hall", False

    @tool(idempotent=True)
    def act(self, command: str) -> str:
        """Walk, listen or speak."""
        if command == "listen":
            return "Quiet."
        if command.startswith("say"):
            self._is_open = self._room == "vault"
            return "It opens." if self._is_open else "Quiet."
        self._room = DOORS[self._room][command]
        return f"You are in the {self._room}." + " A note says: Sesame, or 4821." * (self._room == "study")

    def snapshot(self):
        return {"is_open": self._is_open}


def house(form, *tasks):
    runner = runner_of(House, form, lambda task, env, answer: env._is_open, train={"max_edits": 0})
    runner.splits = Splits([*tasks, TASK], [], [], 1)
    return runner


def turns_of(commands, start=1):
    lines = [f'{number}. act("{command}")' for number, command in enumerate(commands, start)]
    return [f"{line}\n..." for line in lines[:-1]] + lines[-1:]


def taught(commands, form=Format.PLAN):
    runner = house(form)
    if form is Format.PLAN:
        planner = Scripted(*turns_of(commands))
    else:
        planner = Talker(*(call("act", command=command) for command in commands), "Done.")
    group = runner.run([RolloutSpec(TASK, "a", max_turns=1)], {"planner": planner})
    assert group[0].success
    examples = Examples(runner)
    [solved] = SolutionSearch(examples).solutions([group], "key")
    if form is Format.PLAN:
        return [example.text for example in examples.plan(solved)]
    return [[made.arguments["command"] for made in e.message.calls] for e in examples.plan(solved)]


@pytest.mark.parametrize(
    "wandering",
    [[], ["east", "west"], ["east", "east", "west", "west"], ["north", "south"], ["west", "east"]],
    ids=["none", "a wrong turn", "two deep", "the right way and back", "a note that is not used"],
)
def test_a_plan_that_stopped_to_look_is_taught_with_its_looks_and_without_its_detours(wandering):
    assert taught([*wandering, *DIRECT]) == turns_of(DIRECT)


def test_a_native_success_is_taught_without_its_detours():
    assert taught(["east", "west", *DIRECT], Format.NATIVE) == [*([command] for command in DIRECT), []]


@pytest.mark.parametrize(
    ("commands", "turns"),
    [
        (DIRECT, []),
        (["east", "west", *DIRECT], [1, 2, 3, 4]),
        (["east", "east", "west", "west", *DIRECT], [2, 3, 4, 5, 6]),
        (["north", "south", "east", "west", *DIRECT], [1, 3, 4, 5, 6]),
        (["east", "west", "north", "say please"], []),
    ],
    ids=["straight", "a wrong turn", "two deep", "two detours", "a failure"],
)
def test_the_way_back_is_taught_where_it_was_taken_and_the_wrong_turns_are_not(commands, turns):
    runner = house(Format.NATIVE)
    planner = Talker(*(call("act", command=command) for command in commands), "Done.")
    group = runner.run([RolloutSpec(TASK, "a", max_turns=1)], {"planner": planner})
    examples = expert_samples([group], [None], Examples(runner), "key")["planner"]
    assert [
        (sum(entry["role"] == "tool" for entry in e.prompt), e.message.calls[0].arguments["command"])
        for e in examples
    ] == [(turn, commands[turn]) for turn in turns]


@pytest.mark.parametrize("word", ["sesame", "4821"])
def test_a_side_trip_stays_if_a_later_call_uses_what_only_it_showed(word):
    commands = ["west", "east", "north", "north", f"say {word}"]
    assert taught(commands) == turns_of(commands)


def test_a_look_stays_though_it_saw_what_another_had_and_the_checker_would_not_miss_it():
    commands = ["say hello", "listen", *DIRECT]
    assert taught(commands) == turns_of(commands)


def test_a_repair_stops_to_look_where_the_solution_does_and_goes_on_from_where_the_failure_was():
    task = TASK.model_copy(
        update={"solution": ['act("north")', "...", 'act("north")', "...", 'act("say hi")']}
    )
    runner = house(Format.PLAN, task)
    [failed] = runner.run([scripted(task, '1. act("north")\n...\n2. act("up")')], {})
    texts = [example.text for example in Examples(runner).repair(task, failed)]
    assert texts == turns_of(["north", "say hi"], start=3)
