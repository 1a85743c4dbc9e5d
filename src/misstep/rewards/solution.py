"""What a task's solution does when it is really run, and grading an end state against that."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from misstep.envs.executor import Executor
from misstep.render.matches import name_of
from misstep.types.episode import Step, answer_in
from misstep.types.plan import Plan
from misstep.types.protocols import Inspectable
from misstep.types.task import Task

Open = Callable[[Task], AbstractAsyncContextManager[Inspectable]]
Leaves = dict[tuple[str | int, ...], Any]
NOTHING_ELSE = "no other change"
ABSENT = object()


@dataclass(frozen=True)
class Solution:
    steps: list[Step]
    states: list[Leaves]
    """This holds the state before the first step, and after each one."""

    @cached_property
    def effects(self) -> dict[str, Leaves]:
        """Return each step's changes that last to the end, named as the critic should name them."""
        effects: dict[str, Leaves] = {}
        for step, before, after in zip(self.steps, self.states, self.states[1:], strict=False):
            lasting = {
                path: after.get(path, ABSENT)
                for path in before.keys() | after.keys()
                if before.get(path, ABSENT) != after.get(path, ABSENT) == self.states[-1].get(path, ABSENT)
                if after.get(path, ABSENT) != self.states[0].get(path, ABSENT)
            }
            if lasting:
                effects.setdefault(name_of(step), {}).update(lasting)
        return effects

    def milestones(self, state: Leaves, steps: list[Step]) -> dict[str, bool]:
        met = {
            name: all(state.get(path, ABSENT) == value for path, value in changes.items())
            for name, changes in self.effects.items()
        }
        if self.only_reads:
            made = {step.action for step in steps if step.ok}
            met |= {name_of(step): step.action in made for step in self.steps}
        met[NOTHING_ELSE] = all(
            any(known.get(path, ABSENT) == state.get(path, ABSENT) for known in self.states)
            for path in state.keys() | self.states[0].keys()
        )
        return met

    @property
    def only_reads(self) -> bool:
        """Return whether the solution leaves no change and no answer, so only its calls can be graded."""
        return not self.effects and answer_in(self.steps) is None


async def replay(task: Task, plan: Plan, open_env: Open) -> Solution:
    async with open_env(task) as env:
        recorder = _Recorder(env)
        executor = Executor(env, watcher=recorder)
        await executor.run(plan)
    return Solution(executor.log, recorder.states)


def leaves(state: Any) -> Leaves:
    return dict(_walk(state, ()))


@dataclass
class _Recorder:
    env: Inspectable

    def __post_init__(self) -> None:
        self.states: list[Leaves] = []

    async def attempt_began(self) -> None:
        self.states.append(leaves(await self.env.state()))

    async def step_ended(self, step: Step) -> None:
        self.states.append(leaves(await self.env.state()))

    async def attempt_ended(self) -> None:
        pass


def _walk(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if isinstance(value, dict | list):
        # Marks the container itself, so that an empty one differs from none at all.
        yield path, type(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*path, key))
    else:
        yield path, value
