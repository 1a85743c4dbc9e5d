"""The moves that a strategy can make, with budgets, prompts and the trace kept out of its sight.

An episode's record is the agent's whole state. To fork or resume, the strategy is run again from the
top with the recorded turns as a script, and it goes on from wherever the script ends.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from misstep.core import prompts
from misstep.core.episode import CRITIC, PLANNER, Attempt, Episode, Messages, Step, Stop, Turn
from misstep.core.executor import Executor
from misstep.core.keys import digest
from misstep.core.plan import Plan, parse_plan, render_plan, renumber
from misstep.core.protocols import Environment, Paused, Policy, Request, Watcher
from misstep.core.reflection import CHECKLIST_PATTERN, PATTERN, Reflection, field_spans, parse_reflection
from misstep.core.task import Task
from misstep.rollouts.job import Job

REDRAWS = (1.0, 1.0, 1.0, 1.2, 1.2, 1.4, 1.4, 1.6)
"""The temperatures at which a plan that has not been tried is looked for."""


class Halt(Exception):
    """A budget ended the episode."""

    def __init__(self, stop: Stop, reason: str) -> None:
        super().__init__(reason)
        self.stop = stop


class Agent:
    def __init__(
        self,
        job: Job,
        env: Environment,
        policies: Mapping[str, Policy],
        settings: prompts.AgentSettings,
        watcher: Watcher | None = None,
    ) -> None:
        # A strategy holds the agent, so the agent holds nothing of the task but its goal.
        self.episode = Episode(
            id=job.key, task=Task(goal=job.task.goal), faults=job.faults, earlier=env.earlier
        )
        self._key, self._temperature = job.key, job.temperature
        self._script, self._max_turns, self._hint = job.script, job.max_turns, job.hint
        self._policies, self._calibration = policies, job.calibration
        self._settings = settings
        self._executor = Executor(env, self.episode.steps, watcher)
        self._planned_in: int | None = None
        self._plan: Plan = []
        self._unfinished: Plan = []
        if job.checklist:
            self._keep_checklist(job.checklist)

    async def plan(self) -> Plan:
        return await self._ask_planner(self._hint)

    async def replan(self, reflection: Reflection | None = None) -> Plan:
        """A plan for what remains, given the log so far and the critic's reason, if there is one."""
        self._check_budget()
        return await self._ask_planner(reflection)

    async def plan_afresh(self) -> Plan:
        """A plan from the goal alone that has not been tried yet."""
        self._check_attempts()
        tried = {_wording(turn.text) for turn in self.episode.turns}
        return await self._ask_planner(None, log=(), accept=lambda turn: _wording(turn.text) not in tried)

    def retry(self, step: int | None = None) -> Plan:
        """The calls of the last plan that failed or never ran, with no new turn. Empty if there are none.

        `step` is run again too if it only reads, since a bad result need not be an error.
        """
        self._check_budget()
        reread = any(known.number == step and known.read_only for known in self.episode.steps)
        again = [call for call in self._plan if call in self._unfinished or (reread and call.number == step)]
        return renumber(again if self._unfinished else [], self._executor.next_number)

    async def execute(self, plan: Plan) -> bool:
        """Whether every call ran without an error."""
        attempt = Attempt(index=len(self.episode.attempts), turn=self._planned_in)
        self.episode.attempts.append(attempt)
        self._plan, self._planned_in = plan, None
        try:
            self._unfinished = await self._executor.run(plan, attempt.index)
        finally:
            self.episode.cost.tool_calls = self._executor.tool_calls
        return not self._unfinished

    async def critique(self) -> Reflection:
        checklist = await self._checklist()
        forms = self._forms(
            lambda goal: prompts.critic_prompts(self._settings, goal, self.episode.steps, checklist)
        )
        turn = await self._ask(CRITIC, forms, self._settings.max_reflection_tokens, _reflection_is_over)
        reflection = parse_reflection(turn.text)
        reflection.confidence = self._calibration.confidence(_confidence(turn), reflection.is_solved)
        self.episode.attempts[-1].critic_turn = len(self.episode.turns) - 1
        self.episode.reflections.append(reflection)
        return reflection

    async def _checklist(self) -> str:
        """Written once, greedily, so that forks of an episode agree on it. A replayed turn needs none."""
        episode, limit = self.episode, self._settings.max_reflection_tokens
        is_live = len(self._script) <= len(episode.turns) < (self._max_turns or math.inf)
        critic = self._policies.get(CRITIC)
        if critic and self._settings.checklist_first and is_live and episode.checklist is None:
            forms = self._forms(lambda goal: prompts.checklist_prompts(self._settings, goal))
            if prompt := next((form for form in forms if critic.fits(form, limit)), None):
                request = Request(
                    CRITIC, prompt, limit, 0.0, digest(self._key, "checklist"), bool, CHECKLIST_PATTERN
                )
                [turn] = await critic.complete([request])
                self._keep_checklist(turn)
        return episode.checklist.text if episode.checklist else ""

    def _keep_checklist(self, turn: Turn) -> None:
        self.episode.checklist = turn
        self.episode.cost.add_call(turn.prompt_tokens, len(turn.ids))

    def _forms(self, of_goal: Callable[[str], Iterator[Messages]]) -> Iterator[Messages]:
        return prompts.in_conversation(self._settings, self.episode.task.goal, self.episode.earlier, of_goal)

    async def _ask_planner(
        self,
        reflection: Reflection | None,
        log: Sequence[Step] | None = None,
        accept: Callable[[Turn], bool] | None = None,
    ) -> Plan:
        tools, limit = self._executor.env.tools, self._settings.max_plan_steps
        shown = self.episode.steps if log is None else log
        forms = self._forms(
            lambda goal: prompts.planner_prompts(self._settings, tools.values(), goal, shown, reflection)
        )

        def is_over(text: str) -> bool:
            plan = parse_plan(text)
            # After an ending, or a line that names no tool, nothing that has an effect would be run.
            return bool(plan) and (len(plan) >= limit or plan[-1].tool not in tools)

        turn = await self._ask(PLANNER, forms, self._settings.max_plan_tokens, is_over, accept)
        self._planned_in = len(self.episode.turns) - 1
        return parse_plan(turn.text, self._executor.next_number, turn.cut)[:limit]

    async def _ask(
        self,
        role: str,
        forms: Iterator[Messages],
        max_tokens: int,
        enough: Callable[[str], bool],
        accept: Callable[[Turn], bool] | None = None,
    ) -> Turn:
        index = len(self.episode.turns)
        if self._max_turns is not None and index >= self._max_turns:
            raise Paused
        scripted = self._script[index] if index < len(self._script) else None
        if scripted and scripted.role != role:
            raise Paused(f"turn {index + 1} was recorded for the {scripted.role}, not the {role}")
        policy = self._policies.get(role)
        prompt = next((form for form in forms if not policy or policy.fits(form, max_tokens)), None)
        if prompt is None:
            raise Halt(Stop.OUT_OF_CONTEXT, f"the {role}'s prompt does not fit in the model's context")
        if scripted:
            turn = scripted.model_copy(update={"prompt": scripted.prompt or prompt})
        elif policy:
            key, pattern = digest(self._key, index), PATTERN if role == CRITIC else ""
            request = Request(role, prompt, max_tokens, self._temperature, key, enough, pattern)
            [turn] = (
                [await self._redraw(policy, request, accept)] if accept else await policy.complete([request])
            )
        else:
            raise Paused(f"it is the {role}'s turn")
        self.episode.turns.append(turn)
        self.episode.cost.add_call(turn.prompt_tokens, len(turn.ids))
        return turn

    async def _redraw(self, policy: Policy, request: Request, accept: Callable[[Turn], bool]) -> Turn:
        """Sample ever more freely until a reply is accepted. The others still count in the cost."""
        for draw, temperature in enumerate(REDRAWS):
            [turn] = await policy.complete(
                [replace(request, temperature=temperature, key=digest(request.key, draw))]
            )
            if accept(turn):
                return turn
            self.episode.cost.add_call(turn.prompt_tokens, len(turn.ids))
        raise Halt(Stop.LOOPING, f"{len(REDRAWS)} samples gave no new plan")

    def _check_attempts(self) -> None:
        if (made := len(self.episode.attempts)) >= self._settings.max_attempts:
            raise Halt(Stop.OUT_OF_ATTEMPTS, f"not solved in {made} attempts")

    def _check_budget(self) -> None:
        self._check_attempts()
        attempts = self.episode.attempts
        if len(attempts) >= 2:
            before, last = (self.episode.steps_of(attempt) for attempt in attempts[-2:])
            # A retry is meant to repeat itself; a new plan is not.
            same = [(s.action, s.error) for s in before] == [(s.action, s.error) for s in last]
            if same and attempts[-1].turn is not None:
                raise Halt(Stop.LOOPING, "two attempts in a row made the same calls")


def _wording(text: str) -> str:
    return render_plan(parse_plan(text))


def _reflection_is_over(text: str) -> bool:
    fields = field_spans(text)
    return "advice" in fields or len(fields) < sum(bool(line.strip()) for line in text.split("\n"))


def _confidence(turn: Turn) -> float | None:
    """The probability of the verdict's first token."""
    start, _ = field_spans(turn.text).get("verdict", (len(turn.text), 0))
    return next((math.exp(p) for p, end in zip(turn.logprobs, turn.ends, strict=False) if end > start), None)
