"""Deciding whether a task is solved, after every step of a running episode."""

import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from misstep.core.keys import digest
from misstep.data.results import is_outage
from misstep.envs.state import UNREADABLE
from misstep.rewards.answer_matching import same_answer
from misstep.rewards.leaves import ABSENT, Leaves, changes, leaves, private_parts, without
from misstep.rewards.solution import Solution
from misstep.types.episode import Step, answer_in
from misstep.types.grade import ANSWERED, DECLINED, GOAL, Grade
from misstep.types.protocols import Inspectable, Unavailable
from misstep.types.task import Cannot, Task

Checker = Callable[[Task, Any, Any], Any]
Judge = Callable[[Task, Sequence[Step], Any], Awaitable[bool]]


@dataclass
class Grader:
    """A `Watcher` that keeps its grades out of the agent's sight until the episode is over."""

    task: Task
    env: Inspectable
    checker: Checker | None
    solution: Solution | None
    judge: Judge | None = None
    """The judge grades a task that nothing else does. It is asked only when an attempt ends."""
    pass_score: float = 1.0
    judged: bool = False
    starts: list[Grade] = field(default_factory=list)
    """This holds the grade at the start of each attempt."""
    after: dict[int, Grade] = field(default_factory=dict)
    """This holds the grade after each step, by step number."""
    ends: list[Grade] = field(default_factory=list)
    declinable: list[bool] = field(default_factory=list)
    """For each attempt, this says whether declining at its end would have been right."""
    error: str = ""
    """The checker or `snapshot()` last raised this, on a state that the agent had made."""
    _steps: list[Step] = field(default_factory=list)
    _writes: list[tuple[Step, Leaves]] = field(default_factory=list)
    """Each step that may have had side effects is kept with what it changed in the state."""
    _start: Any = None
    _leaves: Leaves = field(default_factory=dict)
    _verdicts: dict[str, bool] = field(default_factory=dict)

    async def attempt_began(self) -> None:
        self.starts.append(await self.grade(None))

    async def step_ended(self, step: Step) -> None:
        self._steps.append(step)
        self.after[step.number] = await self.grade(answer_in([step]), step)

    async def attempt_ended(self) -> None:
        took_steps = self._steps and self._steps[-1].attempt == len(self.ends)
        end = self.after[self._steps[-1].number] if took_steps else self.starts[-1]
        if self.judged:
            end = await self.final_grade(answer_in(self._steps) if took_steps else None)
            self.after |= {self._steps[-1].number: end} if took_steps else {}
        self.ends.append(end)
        self.declinable.append(not end.success and (await self.grade(Cannot(""))).success)

    async def final_grade(self, answer: Any) -> Grade:
        grade = await self.grade(answer)
        if not (self.judge and self.judged and (self._steps or answer is not None)):
            return grade
        key = digest(len(self._steps), answer, isinstance(answer, Cannot))
        if key not in self._verdicts:
            self._verdicts[key] = await self.judge(self.task, self._steps, answer)
        return Grade(
            float(self._verdicts[key]), self._verdicts[key], {GOAL: self._verdicts[key]}, grade.state
        )

    def has_changed(self, end: Grade) -> bool:
        """Return whether the steps left a change. Where the state cannot be read, every write is one."""
        if not any(step.may_have_written for step in self._steps):
            return False
        is_blind = self.solution.is_blind if self.solution else UNREADABLE in leaves(self._start).values()
        return is_blind or end.state != self.starts[0].state

    async def grade(self, answer: Any, step: Step | None = None) -> Grade:
        """Grade the state as it stands. `step` is the one that has just ended, if any."""
        try:
            return await self._grade(answer, step)
        except Unavailable as error:
            cause = error.__cause__
            # It worked on the first state. So unless a service is down, it is the agent that broke it.
            if not self.starts or cause is None or is_outage(cause):
                raise
            self.error = self.error if isinstance(answer, Cannot) and not answer else str(error)
            unmet = dict.fromkeys(self.starts[0].milestones, False)
            last = self.after[max(self.after)] if self.after else self.starts[0]
            milestones = unmet if all(last.milestones.values()) else last.milestones
            return Grade(0.0, False, milestones, digest(str(error)))

    async def _grade(self, answer: Any, step: Step | None) -> Grade:
        state = self._observe(await self.env.state(), step)
        verdict = await self.env.inspect(lambda instance: self._ask_user(instance, answer))
        if isinstance(verdict, dict):
            return Grade(float(all(verdict.values())), all(verdict.values()), verdict, state)
        if self.judge and verdict is None and self.solution is None and self.task.answer is None:
            self.judged, verdict = True, 0.0
        success, milestones = self._match(answer)
        if verdict is not None:
            # The solution still names the steps on the way, but the user's own verdict decides.
            success = verdict >= self.pass_score
            milestones = dict.fromkeys(milestones, True) if success else milestones
            milestones = milestones if self.solution else {GOAL: success}
        if self.solution and not success and all(milestones.values()):  # Perhaps a list's order matters.
            exact = self.solution.by_position(self._leaves, self._steps, self._unseen())
            milestones = {name: exact.get(name, True) for name in milestones}
        return Grade(float(success) if verdict is None else verdict, success, milestones, state)

    def _observe(self, state: Any, step: Step | None) -> str:
        """Note the state, and return a hash of how it differs from the first."""
        if self.solution:
            before, now = self._leaves, without(leaves(state), self.solution.noise)
            if step and step.read_only:
                self.solution = self.solution.ignoring(private_parts(changes(before, now)), hides=True)
            elif step and step.may_have_written:
                self._writes.append((step, changes(before, now)))
            self._leaves = without(now, self.solution.noise)
        self._start = self._start if self.starts else state
        if not (isinstance(state, dict) and isinstance(self._start, dict)):
            return digest(state)
        noise = self.solution.noise if self.solution else frozenset()
        changed = {k: v for k, v in state.items() if self._start.get(k, ABSENT) != v and (k,) not in noise}
        return digest(changed, sorted(self._start.keys() - state.keys()))

    def _ask_user(self, instance: Any, answer: Any) -> Any:
        if self.checker:
            return _then(self.checker(self.task, instance, answer), "the checker")
        return _then(instance.get_reward(), "get_reward") if hasattr(instance, "get_reward") else None

    def _unseen(self) -> list[Step]:
        noise = self.solution.noise if self.solution else frozenset()
        return [step for step, changed in self._writes if not without(changed, noise)]

    def _match(self, answer: Any) -> tuple[bool, dict[str, bool]]:
        expected = self.task.answer
        milestones: dict[str, bool] = {}
        same_state = self.solution is not None or expected is not None
        if self.solution:
            milestones = self.solution.milestones(self._leaves, self._steps, self._unseen())
            same_state = self._leaves == self.solution.states[-1]
            expected = answer_in(self.solution.steps) if expected is None else expected
        if expected is not None:
            # A value that was given apart, or read from a result, is no question even if it ends in `?`.
            may_ask = self.task.answer is None and bool(self.solution and not self.solution.steps[-1].uses)
            milestones[DECLINED if isinstance(expected, Cannot) else ANSWERED] = same_answer(
                answer, expected, self.task.goal, may_ask
            )
        wrongly_declined = isinstance(answer, Cannot) and not isinstance(expected, Cannot)
        return same_state and all(milestones.values()) and not wrongly_declined, milestones


def _then(value: Any, source: str) -> Any:
    async def later() -> Any:
        return _verdict(await value, source)

    return later() if inspect.isawaitable(value) else _verdict(value, source)


def _verdict(value: Any, source: str) -> float | dict[str, bool]:
    if isinstance(value, Mapping) and value:
        return {str(name): bool(met) for name, met in value.items()}
    if not hasattr(value, "__float__") or math.isnan(value):
        raise ValueError(
            f"{source} returned {value!r}; return a bool, a score from 0 to 1, or a dict of named milestones"
        )
    return min(1.0, max(0.0, float(value)))
