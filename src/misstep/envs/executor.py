"""Running a plan graph against an environment."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from misstep.core.errors import suggest
from misstep.types.episode import Observation, Step
from misstep.types.messages import Status
from misstep.types.plan import Call, Plan
from misstep.types.protocols import Environment, Watcher
from misstep.types.tools import ENDINGS

PASSING = (Status.ERROR, Status.TIMEOUT, Status.DOWN)
"""A second try may not meet these failures."""
HELD = "not run, since the review held it back"


@dataclass
class Executor:
    """The executor appends each step that it tries to `log`. Calls that an error blocks leave no step."""

    env: Environment
    log: list[Step] = field(default_factory=list)
    watcher: Watcher | None = None
    holds: Callable[[Step], Awaitable[bool]] | None = None
    """This is asked before each call with side effects, which does not run if the answer is True."""
    tool_calls: int = 0
    retries: int = 0
    """A call that fails is made again at once up to this many times, if it is safe to repeat."""

    @property
    def next_number(self) -> int:
        return self.log[-1].number + 1 if self.log else 1

    async def run(self, plan: Plan, attempt: int = 0) -> Plan:
        """Run the plan as a whole attempt, and return the calls that failed or were never tried."""
        await self.begin()
        unfinished = await self.extend(plan, attempt)
        await self.end()
        return unfinished

    async def begin(self) -> None:
        await self.env.begin_attempt()
        if self.watcher:
            await self.watcher.attempt_began()

    async def end(self) -> None:
        if self.watcher:
            await self.watcher.attempt_ended()

    async def extend(self, plan: Plan, attempt: int) -> Plan:
        """Run a plan as `run` does, but within an attempt that has begun."""
        first = len(self.log)
        reads: list[Step] = []
        skipped: set[int] = set()
        for call in plan:
            tool = self.env.tools.get(call.tool)
            is_read = tool is not None and tool.read_only and not call.problem
            if not is_read or any(read.number in call.uses for read in reads):
                await self._run_batch(reads)
            if any(step.done for step in self.log[first:]):
                break
            stopped = skipped | {step.number for step in self.log[first:] if not step.ok}
            if stopped and (not is_read or stopped.intersection(call.uses)):
                skipped.add(call.number)
                continue
            step, needs_running = self._prepare(call, attempt)
            if not needs_running:
                await self._run_batch(reads)
                await self._record(step)
            elif is_read:
                reads.append(step)
            elif self.holds and await self.holds(step):
                step.status, step.error = Status.HELD, HELD
                await self._record(step)
            else:
                await self._run_batch([step])
        await self._run_batch(reads)
        done = {step.number for step in self.log[first:] if step.ok}
        return [call for call in plan if call.number not in done]

    def _prepare(self, call: Call, attempt: int) -> tuple[Step, bool]:
        """Return the call as a step, and whether the environment has to run it."""
        step = Step(
            number=call.number,
            attempt=attempt,
            line=call.line,
            call=str(call),
            tool=call.tool,
            uses=call.uses,
        )
        tool = ENDINGS.get(call.tool) or self.env.tools.get(call.tool)
        step.read_only, step.routine = bool(tool and tool.read_only), bool(tool and tool.routine)
        results = {earlier.number: earlier.result for earlier in self.log if earlier.ok}
        try:
            if call.problem or tool is None:
                raise ValueError(
                    call.problem or f"no tool `{call.tool}`.{suggest(call.tool, self.env.tools)}"
                )
            resolved = call.with_references(lambda reference: reference.follow(results))
            step.arguments = tool.bind(resolved.args, resolved.kwargs)
        except ValueError as error:
            step.status, step.error = Status.INVALID, str(error)
            return step, False
        if call.tool in ENDINGS:
            return step, False
        earlier = None if tool.repeatable else self._done_before(step)
        if earlier:
            _observe(step, earlier)
            step.status = Status.REUSED if earlier.ok else Status.UNKNOWN
        return step, earlier is None

    def _done_before(self, step: Step) -> Step | None:
        """Return the earlier attempt's step whose side effect this one would repeat."""
        twins = [earlier for earlier in self.log if earlier.action == step.action]
        happened = [t for t in twins if t.attempt < step.attempt and t.status in (Status.OK, Status.UNKNOWN)]
        # A plan that makes the same call more often than earlier attempts did means the extra ones.
        restated = sum(twin.attempt == step.attempt for twin in twins)
        return happened[restated] if restated < len(happened) else None

    async def _run_batch(self, steps: list[Step]) -> None:
        waiting = list(steps)
        for tries in range(1, 2 + self.retries):
            if not waiting:
                break
            observations = await self.env.run([(step.tool, step.arguments) for step in waiting])
            self.tool_calls += len(waiting)
            for step, observation in zip(waiting, observations, strict=True):
                _observe(step, observation)
                step.tries = tries
            waiting = [s for s in waiting if s.status in PASSING and self.env.tools[s.tool].repeatable]
        for step in steps:
            await self._record(step)
        steps.clear()

    async def _record(self, step: Step) -> None:
        self.log.append(step)
        if self.watcher:
            await self.watcher.step_ended(step)


def _observe(step: Step, observation: Observation) -> None:
    step.status, step.result, step.error = observation.status, observation.result, observation.error
    step.fault, step.done = observation.fault, observation.done
