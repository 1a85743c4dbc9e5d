"""What a task's solution does when it is really run, and grading an end state against that."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import cached_property

from misstep.envs.executor import Executor
from misstep.envs.state import UNREADABLE
from misstep.render.matches import name_of
from misstep.rewards.leaves import ABSENT, Leaves, Path, changes, is_private, leaves, private_parts, without
from misstep.rewards.places import Places
from misstep.types.episode import Step, answer_in
from misstep.types.grade import NOTHING_ELSE
from misstep.types.messages import Status
from misstep.types.plan import Plan
from misstep.types.protocols import Inspectable
from misstep.types.task import Task

Open = Callable[[Task], AbstractAsyncContextManager[Inspectable]]


@dataclass(frozen=True)
class Solution:
    goal: str
    steps: list[Step]
    states: list[Leaves]
    """This holds the state before the first step, and after each one."""
    noise: frozenset[Path] = frozenset()
    """These private attributes are not compared, since a read changes them or they differ from run to run."""
    hides: bool = False
    """The noise may hold real state too, such as a private database in which reads are logged."""
    enablers: frozenset[int] = frozenset()
    """These steps, such as an unlock, only make a later one possible. They are no milestones."""

    def ignoring(self, noise: frozenset[Path], hides: bool) -> "Solution":
        if noise <= self.noise:
            return self
        states = [without(state, noise) for state in self.states]
        return replace(self, states=states, noise=self.noise | noise, hides=self.hides or hides)

    @cached_property
    def unseen(self) -> list[Step]:
        """Return the calls that may have changed something that the state does not show."""
        pairs = zip(self.steps, self.states, self.states[1:], strict=False)
        return [step for step, before, after in pairs if step.may_have_written and before == after]

    @cached_property
    def is_blind(self) -> bool:
        """Return whether there is state that cannot be read, so that calls have to be compared as well."""
        return self.hides or UNREADABLE in self.states[0].values() or (self.only_reads and bool(self.unseen))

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
            if lasting and step.number not in self.enablers:
                effects.setdefault(name_of(step, self.goal), {}).update(lasting)
        return effects

    def milestones(self, state: Leaves, steps: list[Step], unseen: list[Step]) -> dict[str, bool]:
        """Grade a state, given the steps that led to it and those of them that left no trace in it."""
        if not (self.effects and self._placed[1].effects):
            return self.by_position(state, steps, unseen)
        places, placed = self._placed
        known = zip(reversed(self.states), reversed(placed.states), strict=True)
        arranged = next((form for own, form in known if own == state), None) or places.of(state)
        return placed.by_position(arranged, steps, unseen)

    @cached_property
    def _placed(self) -> tuple[Places, "Solution"]:
        places = Places(self.states)
        return places, self if places.states == self.states else replace(self, states=places.states)

    def by_position(self, state: Leaves, steps: list[Step], unseen: list[Step]) -> dict[str, bool]:
        """Grade it as if every list's order mattered."""
        met = {
            name: all(state.get(path, ABSENT) == value for path, value in effect.items())
            for name, effect in self.effects.items()
        }
        made = {step.action for step in steps if step.ok}
        needed = self.steps if self.only_reads else self.unseen if self.is_blind else []
        for step in needed:
            name = name_of(step, self.goal)
            met[name] = met.get(name, True) and step.action in made
        extra = Counter(step.action for step in unseen) - Counter(step.action for step in self.steps)
        met[NOTHING_ELSE] = not (self.is_blind and extra) and all(
            any(known.get(path, ABSENT) == state.get(path, ABSENT) for known in self.states)
            for path in state.keys() | self.states[0].keys()
        )
        return met

    @property
    def only_reads(self) -> bool:
        """Return whether the solution leaves no change and no answer, so only its calls can be graded."""
        return not self.effects and answer_in(self.steps) is None


async def replay(task: Task, plan: Plan, open_env: Open) -> Solution:
    solution = await _replay_once(task, plan, open_env)
    # A private text or float may be a time or a scratch folder, which only a second run can show.
    if any(
        path and is_private(path[-1]) and isinstance(v, str | float)
        for path, v in solution.states[-1].items()
    ):
        again = await _replay_once(task, plan, open_env)
        pairs = zip(solution.states, again.states, strict=False)
        varying = (
            path
            for one, other in pairs
            for path in changes(one, other)
            if not isinstance(one.get(path), type)
        )
        solution = solution.ignoring(
            frozenset(path for path in varying if path and is_private(path[-1])), False
        )
    for step, before, after in zip(solution.steps, solution.states, solution.states[1:], strict=False):
        solution = (
            solution.ignoring(private_parts(changes(before, after)), True) if step.read_only else solution
        )
    return solution


async def with_enablers(solution: Solution, task: Task, plan: Plan, open_env: Open) -> Solution:
    """Find the changes that take no value from the goal, and without which a later change meets an error."""
    enablers, effects = set(), solution.effects
    changing = [step for step in solution.steps if name_of(step, task.goal) in effects]
    for step in changing[:-1]:
        if name_of(step) == step.tool and not any(step.number in later.uses for later in solution.steps):
            async with open_env(task) as env:
                executor = Executor(env)
                await executor.run([call for call in plan if call.number != step.number])
            if any(later.status is Status.ERROR for later in executor.log):
                enablers.add(step.number)
    return replace(solution, enablers=frozenset(enablers)) if enablers else solution


async def _replay_once(task: Task, plan: Plan, open_env: Open) -> Solution:
    async with open_env(task) as env:
        recorder = _Recorder(env)
        executor = Executor(env, watcher=recorder)
        await executor.run(plan)
    return Solution(task.goal, executor.log, recorder.states)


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
