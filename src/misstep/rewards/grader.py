"""Deciding whether a task is solved, after every step of a running episode."""

import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from misstep.core.keys import digest
from misstep.rewards.solution import Solution, leaves, same_answer
from misstep.types.episode import Step, answer_in
from misstep.types.protocols import Inspectable, Unavailable
from misstep.types.task import Cannot, Task

Checker = Callable[[Task, Any, Any], Any]
Judge = Callable[[Task, Sequence[Step], Any], Awaitable[bool]]
GOAL, ANSWERED, DECLINED = "goal", "answer", "decline"


@dataclass(frozen=True)
class Mark:
    """How things stand at one moment."""

    success: bool
    milestones: dict[str, bool]
    state: str


@dataclass
class Grader:
    """A `Watcher`. Its marks stay here, out of the agent's sight, until the episode is over."""

    task: Task
    env: Inspectable
    checker: Checker | None
    solution: Solution | None
    judge: Judge | None = None
    """For a task that nothing else grades. It is asked only when an attempt ends."""
    judged: bool = False
    starts: list[Mark] = field(default_factory=list)
    """By attempt."""
    after: dict[int, Mark] = field(default_factory=dict)
    """By step number."""
    ends: list[Mark] = field(default_factory=list)
    declinable: list[bool] = field(default_factory=list)
    """By attempt: whether declining at its end would have been right."""
    _steps: list[Step] = field(default_factory=list)
    _verdicts: dict[str, bool] = field(default_factory=dict)

    async def attempt_began(self) -> None:
        self.starts.append(await self.mark(None))

    async def step_ended(self, step: Step) -> None:
        self._steps.append(step)
        self.after[step.number] = await self.mark(answer_in([step]))

    async def attempt_ended(self) -> None:
        took_steps = self._steps and self._steps[-1].attempt == len(self.ends)
        end = self.after[self._steps[-1].number] if took_steps else self.starts[-1]
        if self.judged:
            end = await self.final_mark(answer_in(self._steps) if took_steps else None)
            self.after |= {self._steps[-1].number: end} if took_steps else {}
        self.ends.append(end)
        self.declinable.append(not end.success and (await self.mark(Cannot(""))).success)

    async def final_mark(self, answer: Any) -> Mark:
        mark = await self.mark(answer)
        if not (self.judge and self.judged and (self._steps or answer is not None)):
            return mark
        key = digest(len(self._steps), answer, isinstance(answer, Cannot))
        if key not in self._verdicts:
            self._verdicts[key] = await self.judge(self.task, self._steps, answer)
        return Mark(self._verdicts[key], {GOAL: self._verdicts[key]}, mark.state)

    async def mark(self, answer: Any) -> Mark:
        state = await self.env.state()
        verdict = await self.env.inspect(lambda instance: self._ask_user(instance, answer))
        if isinstance(verdict, dict):
            return Mark(all(verdict.values()), verdict, digest(state))
        if self.judge and verdict is None and self.solution is None and self.task.answer is None:
            self.judged, verdict = True, False
        success, milestones = self._match(state, answer)
        if verdict is not None:
            # The solution still names the steps on the way, but the user's own verdict decides.
            success = verdict
            milestones = dict.fromkeys(milestones, True) if success else milestones
            milestones = milestones if self.solution else {GOAL: success}
        return Mark(success, milestones, digest(state))

    def _ask_user(self, instance: Any, answer: Any) -> Any:
        if self.checker:
            return _then(self.checker(self.task, instance, answer), "the checker")
        return _then(instance.get_reward(), "get_reward") if hasattr(instance, "get_reward") else None

    def _match(self, state: Any, answer: Any) -> tuple[bool, dict[str, bool]]:
        expected = self.task.answer
        milestones: dict[str, bool] = {}
        same_state = self.solution is not None or expected is not None
        if self.solution:
            now = leaves(state)
            milestones = self.solution.milestones(now, self._steps)
            same_state = now == self.solution.states[-1]
            expected = answer_in(self.solution.steps) if expected is None else expected
        if expected is not None:
            milestones[DECLINED if isinstance(expected, Cannot) else ANSWERED] = same_answer(answer, expected)
        wrongly_declined = isinstance(answer, Cannot) and not isinstance(expected, Cannot)
        return same_state and all(milestones.values()) and not wrongly_declined, milestones


def _then(value: Any, source: str) -> Any:
    async def later() -> Any:
        return _verdict(await value, source)

    return later() if inspect.isawaitable(value) else _verdict(value, source)


def _verdict(value: Any, source: str) -> bool | dict[str, bool]:
    if isinstance(value, Mapping) and value:
        return {str(name): bool(met) for name, met in value.items()}
    if not hasattr(value, "__float__") or math.isnan(value):
        raise Unavailable(f"{source} returned {value!r}; return a bool or a dict of named milestones")
    return float(value) >= 1
