"""The moves that a strategy can make, with budgets, prompts and the trace kept out of its sight."""

import copy
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from misstep.agents import native
from misstep.agents.state import EpisodeState
from misstep.agents.transcript import Question
from misstep.agents.weighing import weighed
from misstep.data.results import may_pass
from misstep.render import plan as prompts
from misstep.render import replies
from misstep.render.critic import critic_prompts
from misstep.render.patterns import plan_pattern
from misstep.types.episode import CRITIC, FINAL_CRITIC, PLANNER, SOLVER, Episode, Step, Stop, Turn
from misstep.types.messages import Status
from misstep.types.plan import Plan, parse_plan, render_plan, renumber, up_to_look
from misstep.types.protocols import Halt
from misstep.types.reflection import Cause, Next, Reflection, parse_reflection, reflection_pattern
from misstep.types.settings import Format
from misstep.types.tools import ENDINGS


class Agent:
    """A strategy acts through this.

    Any move may end the episode, at a budget, by raising: do not catch it.
    """

    def __init__(self, state: EpisodeState) -> None:
        self._state = state
        self._planned_in: int | None = None
        self._advice: Reflection | None = None
        """The last plan was written under this, and so is its rest after a look."""
        self._plan: Plan = []
        self._unfinished: Plan = []

    async def plan(self) -> Plan:
        """Ask for a whole plan for the goal."""
        return await self._ask_plan(self._state.round.advice, self._opening_log())

    async def replan(self, reflection: Reflection | None = None) -> Plan:
        """Ask for a plan for what remains, given the log so far and the critic's reason, if there is one."""
        self._state.check_progress()
        self._widen(reflection)
        return await self._ask_plan(reflection, self._state.episode.steps)

    def retry(self, step: int | None = None) -> Plan:
        """Return the last plan's calls that failed or never ran, if any, with no new turn.

        `step` is run again too if it only reads, since a bad result need not be an error.
        """
        self._state.check_progress()
        reread = any(known.number == step and known.read_only for known in self._state.episode.steps)
        again = [call for call in self._plan if call in self._unfinished or (reread and call.number == step)]
        return renumber(again if self._unfinished else [], self._state.executor.next_number)

    async def execute(self, plan: Plan) -> bool:
        """Run the plan as one attempt, and say whether every call ran without an error.

        The planner is asked again where a plan stops to look, and in the native format after every result.
        """
        state, turn, self._planned_in = self._state, self._planned_in, None
        await state.begin_attempt(turn)
        if state.is_native:
            self._plan, self._unfinished, has_ended = await native.run_attempt(state, plan, turn)
            return has_ended
        self._plan, start = plan, len(state.episode.steps)
        advice = None if turn is None else self._advice
        self._unfinished = await state.run(plan)
        while self._plan and self._plan[-1].looks:
            if self._unfinished or len(state.episode.steps) - start >= state.settings.max_plan_steps:
                state.transcript.skip_rest(PLANNER)
                return False
            native.check_repeats(state, state.episode.steps[start:])
            self._plan = await self._write_plan(advice, state.episode.steps, continues=True)
            self._unfinished = await state.run(self._plan, len(state.episode.turns) - 1)
        return not self._unfinished

    async def critique(self) -> Reflection:
        """Ask the critic to review the log. The review replaces any earlier one of the same attempt."""
        state = self._state
        if state.screens and (passed := await self._review(CRITIC)).next is Next.FINISH:
            return passed
        reflection = await self._review(state.playing(CRITIC))
        is_last = reflection.next in (Next.FINISH, Next.GIVE_UP) and not state.round.is_partial
        if is_last and not state.round.cast and state.transcript.offers(FINAL_CRITIC):
            return await self._review(FINAL_CRITIC)
        return reflection

    async def _review(self, role: str) -> Reflection:
        state, episode, settings = self._state, self._state.episode, self._state.settings
        if not episode.attempts:
            raise ValueError("critique() needs an attempt to review, so call execute() first")
        if state.round.is_partial:
            checklist = "; ".join(state.round.milestones)
        else:
            checklist = await state.checklist(role) if settings.checklist_first else ""
        forms = critic_prompts(state.log, episode, episode.steps, checklist, state.round.is_partial)
        pattern = reflection_pattern(max(len(episode.steps) + 1, checklist.count(";") + 1))
        turn = await state.ask(
            Question(role, forms, settings.max_reflection_tokens, replies.reflection_is_over, pattern)
        )
        reflection = parse_reflection(turn.text)
        reflection.confidence = replies.confidence(turn)
        if role == CRITIC:
            reflection = weighed(episode, turn, reflection, state.calibration)
        if episode.attempts[-1].critic_turn is not None:
            episode.reflections.pop()
        episode.attempts[-1].critic_turn = len(episode.turns) - 1
        episode.reflections.append(reflection)
        return reflection

    def _opening_log(self) -> list[Step]:
        """Return the steps for a first prompt.

        A milestone's has only results that cannot be looked up again.
        """
        state = self._state
        if state.round.milestones and not state.attempts:
            return [s for s in state.episode.steps if s.result not in (None, "ok") and not s.read_only]
        return state.episode.steps

    def _widen(self, reflection: Reflection | None) -> None:
        state = self._state
        steps = state.episode.steps_of(state.attempts[-1]) if state.attempts else []
        known = state.shelf.tools.keys() | ENDINGS.keys()
        invented = [step.tool for step in steps if step.status is Status.INVALID and step.tool not in known]
        if any(invented) or (reflection and reflection.cause is Cause.WRONG_TOOL):
            state.shelf = state.shelf.widened(" ".join([*invented, reflection.advice if reflection else ""]))

    async def _ask_plan(
        self, advice: Reflection | None, log: Sequence[Step], accept: Callable[[Turn], bool] | None = None
    ) -> Plan:
        state = self._state
        state.check_review()
        plan = await (
            native.open_attempt(state, advice) if state.is_native else self._write_plan(advice, log, accept)
        )
        self._planned_in, self._advice = len(state.episode.turns) - 1, advice
        return plan

    async def _write_plan(
        self,
        advice: Reflection | None,
        log: Sequence[Step],
        accept: Callable[[Turn], bool] | None = None,
        continues: bool = False,
    ) -> Plan:
        """Ask for a plan in the plan format, as far as its first look."""
        state, limit = self._state, self._state.settings.max_plan_steps
        if (written := self._written_plan(continues)) and state.log.format is not Format.PLAN_V1:
            *first, last = up_to_look(written[: native.before_unseen_id(state, written)])
            if last.looks or len(first) + 1 < len(written):
                rest = [render_plan(written[len(first) + 1 :])]
                state.transcript.rewrite(render_plan([*first, replace(last, looks=True)]), PLANNER, rest)
        enough = partial(replies.plan_is_over, state.shelf.tools, limit)
        turn = await state.ask(self._question(advice, log, enough, continues=continues, accept=accept))
        return up_to_look(parse_plan(turn.text, state.executor.next_number, turn.cut)[:limit])

    def _written_plan(self, continues: bool = False) -> Plan | None:
        """Return the script's next written plan. It is to be learned, so its tools are put on show."""
        state = self._state
        if (text := state.transcript.written_plan(continues)) is None:
            return None
        plan = parse_plan(text, state.executor.next_number)
        state.shelf = state.shelf.keeping(call.tool for call in plan)
        return plan

    def _question(
        self,
        advice: Reflection | None,
        log: Sequence[Step],
        enough: Callable[[str], bool],
        stepwise: bool = False,
        continues: bool = False,
        accept: Callable[[Turn], bool] | None = None,
    ) -> Question:
        state, tools = self._state, self._state.shelf.shown()
        lessons, recalled = state.episode.lessons, []
        if lessons is not None and state.log.format is Format.PLAN_V1:
            earlier = (prompts.advice_line(r) for r in state.episode.reflections[:-1] if not r.is_solved)
            recalled = [*lessons, *earlier]
        instructions = prompts.STEPWISE if stepwise else prompts.INSTRUCTIONS
        forms = prompts.planner_prompts(state.log, state.episode, tools, log, advice, recalled, instructions)
        pattern, limit = plan_pattern(tools, stepwise) if state.strict else "", state.settings.max_plan_tokens
        role = state.playing(PLANNER)
        return Question(role, forms, limit, enough, pattern, state.strict, stepwise, continues, accept)


class FullAgent(Agent):
    """This agent adds the moves that only built-in strategies make."""

    @property
    def state(self) -> EpisodeState:
        return self._state

    @property
    def last_plan(self) -> Plan:
        """Return the calls that were run last, which in a longer attempt are not those that opened it."""
        return self._plan

    async def next_plan(self, reflection: Reflection | None) -> Plan:
        """Return the retry or the repair that a reflection asks for. With none, a first plan."""
        if reflection is None:
            return await self.plan()
        again = self.retry(reflection.step) if reflection.next is Next.RETRY else []
        return again or await self.replan(reflection)

    def restore(self, episode: Episode, plan: Plan, is_retry: bool) -> None:
        """Go on from a record, between two moves. `plan` is the last one made, whether or not it has run."""
        state, current = self._state, self._state.episode
        for name in ("messages", "turns", "steps", "attempts", "reflections", "asides"):
            getattr(current, name)[:] = getattr(episode, name)
        current.checklist, current.cost, current.lessons = episode.checklist, episode.cost, episode.lessons
        state.shelf = state.shelf.keeping(step.tool for step in current.steps if step.ok)
        done = {step.number for step in current.steps if step.ok}
        self._plan, self._unfinished = plan, [call for call in plan if call.number not in done]
        self._planned_in = None if is_retry else len(current.turns) - 1
        self._advice = (
            current.reflections[-1] if state.attempts and current.reflections else state.round.advice
        )

    @asynccontextmanager
    async def fork(self, key: str, temperature: float) -> AsyncIterator["FullAgent"]:
        async with self._state.fork(key, temperature) as state:
            twin = copy.copy(self)
            twin._state = state
            yield twin

    def after_passing_fault(self) -> Plan | None:
        """Return the calls that go on from a failure that may pass, or None if it does not look like one.

        A side effect that may have happened is taken as done, and a read that found nothing is made again.
        """
        state = self._state
        steps = state.episode.steps_of(state.attempts[-1])
        if not (failed := next((step for step in steps if not step.ok), None)):
            return None
        if failed.status is Status.UNKNOWN:
            self._unfinished = [call for call in self._unfinished if call.number != failed.number]
            return self.retry() if self._unfinished else []
        empty = [s.number for s in steps if s.number in failed.uses and s.read_only and not s.result]
        return self.retry(*empty[:1]) if empty or may_pass(failed) else None

    async def plan_afresh(self) -> Plan:
        """Ask for a new plan from the goal alone or, if the planner has no other, try the last again."""
        if self._state.is_native:  # A conversation cannot unsee its error, so the planner just goes on.
            return await self.replan()
        self._state.check_attempts()
        tried = {replies.wording(turn.text) for turn in self._state.episode.turns}
        try:
            return await self._ask_plan(None, (), accept=lambda turn: replies.wording(turn.text) not in tried)
        except Halt as halt:
            if halt.stop is not Stop.LOOPING or not (again := self.retry()):
                raise
            return again

    async def act(self) -> bool:
        """Run one attempt a call at a time, up to its first error.

        Return whether the planner chose to stop.
        """
        state, episode = self._state, self._state.episode
        if state.is_native:
            return await self.execute(await (self.replan() if state.attempts else self.plan()))
        state.check_progress()
        self._widen(None)
        if (plan := self._written_plan()) is not None:
            first, *rest = [*(render_plan([replace(call, looks=False)]) for call in plan), ""]
            state.transcript.rewrite(first, PLANNER, rest)
        advice, earlier = None if state.attempts else state.round.advice, len(episode.steps)
        opening = list(self._opening_log())
        for count in range(state.settings.max_plan_steps):
            log = [*opening, *episode.steps[earlier:]]
            turn = await state.ask(self._question(advice, log, _has_step, stepwise=True, continues=count > 0))
            if not count:
                await state.begin_attempt(len(episode.turns) - 1)
            step = replies.step_in(turn.text, state.executor.next_number, turn.cut)
            if await state.run(step, len(episode.turns) - 1 if count else None):
                return False
            if not step or step[0].tool in ENDINGS:
                return True
            native.check_repeats(state, episode.steps[earlier:])
        return False

    async def gather(self) -> bool:
        """Run a whole plan as one attempt, retrying each failing call. Answering is left to `solve`."""
        state = self._state
        if (written := self._written_plan()) is not None:
            ending = [call for call in written[1:] if call.tool in ENDINGS]
            calls = written[: len(written) - len(ending)]
            state.transcript.rewrite(render_plan(calls), SOLVER, ["".join(map(str, ending))])
        plan = await self.plan()
        state.executor.retries = state.settings.step_retries
        try:
            return await self.execute(plan)
        finally:
            state.executor.retries = 0

    async def solve(self) -> None:
        """Let the solver end the attempt from its results, unless the plan has."""
        state, episode = self._state, self._state.episode
        if any(step.ok and step.tool in ENDINGS for step in episode.steps_of(episode.attempts[-1])):
            return
        forms = prompts.solver_prompts(state.log, episode)
        limit = state.settings.max_plan_tokens
        turn = await state.ask(Question(SOLVER, forms, limit, _has_step, stepwise=True, continues=True))
        calls = replies.step_in(turn.text, state.executor.next_number, turn.cut)
        await state.run([call for call in calls if call.tool in ENDINGS], len(episode.turns) - 1)


def _has_step(text: str) -> bool:
    return bool(replies.step_in(text))
