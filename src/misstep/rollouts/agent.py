"""The moves that a strategy can make, with budgets, prompts and the trace kept out of its sight.

An episode's record is the agent's whole state. To fork or resume, the strategy is run again from the
top with the recorded turns as a script, and it goes on from wherever the script ends.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

from misstep.core import prompts
from misstep.core.episode import CRITIC, PLANNER, Attempt, Episode, Messages, Stop, Turn
from misstep.core.executor import Executor
from misstep.core.keys import digest
from misstep.core.plan import Plan, parse_plan, renumber
from misstep.core.protocols import Environment, Paused, Policy, Request, Watcher
from misstep.core.reflection import Reflection, field_spans, parse_reflection
from misstep.core.task import Task


@dataclass(frozen=True)
class Job:
    """One episode to run."""

    task: Task
    key: str = ""
    """Names the episode and decides its samples."""
    temperature: float = 0.0
    script: Sequence[Turn] = ()
    """Turns to replay before any model is asked."""
    max_turns: int | None = None
    """Pause rather than take a turn past this many, the script's included."""
    checklist: Turn | None = None
    """The recorded checklist that goes with the script."""
    hint: Reflection | None = None
    """Advice for the first plan. Only training gives any."""


Run = Callable[[Sequence[Job]], list[Episode]]


def scripted(task: Task, *texts: str, roles: Sequence[str] = (PLANNER, CRITIC)) -> Job:
    """A job in which the roles say these texts in turn, and no model is asked."""
    script = [Turn(role=role, text=text) for role, text in zip(cycle(roles), texts)]
    return Job(task, script=script, max_turns=len(script))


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
        self.episode = Episode(id=job.key, task=Task(goal=job.task.goal))
        self._key, self._temperature = job.key, job.temperature
        self._script, self._max_turns, self._hint = job.script, job.max_turns, job.hint
        self._policies = policies
        self._settings = settings
        self._executor = Executor(env, self.episode.steps, watcher)
        self._planned_in: int | None = None
        self._unfinished: Plan = []
        if job.checklist:
            self._keep_checklist(job.checklist)

    async def plan(self) -> Plan:
        return await self._ask_planner(self._hint)

    async def replan(self, reflection: Reflection | None = None) -> Plan:
        """A plan for what remains, given the log so far and the critic's reason, if there is one."""
        self._check_budget()
        return await self._ask_planner(reflection)

    def retry(self) -> Plan:
        """The calls of the last plan that failed or never ran, with no new turn. Empty if there are none."""
        self._check_budget()
        return renumber(self._unfinished, self._executor.next_number)

    async def execute(self, plan: Plan) -> bool:
        """Whether every call ran without an error."""
        attempt = Attempt(index=len(self.episode.attempts), turn=self._planned_in)
        self.episode.attempts.append(attempt)
        self._planned_in = None
        try:
            self._unfinished = await self._executor.run(plan, attempt.index)
        finally:
            self.episode.cost.tool_calls = self._executor.tool_calls
        return not self._unfinished

    async def critique(self) -> Reflection:
        checklist = await self._checklist()
        forms = prompts.critic_prompts(self._settings, self.episode.task.goal, self.episode.steps, checklist)
        turn = await self._ask(CRITIC, forms, self._settings.max_reflection_tokens, _reflection_is_over)
        reflection = parse_reflection(turn.text)
        reflection.confidence = _confidence(turn)
        self.episode.attempts[-1].critic_turn = len(self.episode.turns) - 1
        self.episode.reflections.append(reflection)
        return reflection

    async def _checklist(self) -> str:
        """Written once, greedily, so that forks of an episode agree on it. A replayed turn needs none."""
        episode, limit = self.episode, self._settings.max_reflection_tokens
        is_live = len(self._script) <= len(episode.turns) < (self._max_turns or math.inf)
        if self._settings.checklist_first and is_live and episode.checklist is None:
            critic = self._policies[CRITIC]
            prompt = prompts.checklist_prompt(self._settings, episode.task.goal)
            if critic.fits(prompt, limit):
                request = Request(CRITIC, prompt, limit, 0.0, digest(self._key, "checklist"), bool)
                [turn] = await critic.complete([request])
                self._keep_checklist(turn)
        return episode.checklist.text if episode.checklist else ""

    def _keep_checklist(self, turn: Turn) -> None:
        self.episode.checklist = turn
        self.episode.cost.add_call(turn.prompt_tokens, len(turn.ids))

    async def _ask_planner(self, reflection: Reflection | None) -> Plan:
        tools, limit = self._executor.env.tools, self._settings.max_plan_steps
        forms = prompts.planner_prompts(
            self._settings, tools.values(), self.episode.task.goal, self.episode.steps, reflection
        )

        def is_over(text: str) -> bool:
            plan = parse_plan(text)
            # After an ending, or a line that names no tool, nothing that has an effect would be run.
            return bool(plan) and (len(plan) >= limit or plan[-1].tool not in tools)

        turn = await self._ask(PLANNER, forms, self._settings.max_plan_tokens, is_over)
        self._planned_in = len(self.episode.turns) - 1
        return parse_plan(turn.text, self._executor.next_number, turn.cut)[:limit]

    async def _ask(
        self, role: str, forms: Iterator[Messages], max_tokens: int, enough: Callable[[str], bool]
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
        else:
            request = Request(role, prompt, max_tokens, self._temperature, digest(self._key, index), enough)
            [turn] = await self._policies[role].complete([request])
        self.episode.turns.append(turn)
        self.episode.cost.add_call(turn.prompt_tokens, len(turn.ids))
        return turn

    def _check_budget(self) -> None:
        attempts = self.episode.attempts
        if len(attempts) >= self._settings.max_attempts:
            raise Halt(Stop.OUT_OF_ATTEMPTS, f"not solved in {len(attempts)} attempts")
        if len(attempts) >= 2:
            before, last = (self.episode.steps_of(attempt) for attempt in attempts[-2:])
            # A retry is meant to repeat itself; a new plan is not.
            same = [(s.action, s.error) for s in before] == [(s.action, s.error) for s in last]
            if same and attempts[-1].turn is not None:
                raise Halt(Stop.LOOPING, "two attempts in a row made the same calls")


def _reflection_is_over(text: str) -> bool:
    fields = field_spans(text)
    return "advice" in fields or len(fields) < sum(bool(line.strip()) for line in text.split("\n"))


def _confidence(turn: Turn) -> float | None:
    """The probability of the verdict's first token."""
    start, _ = field_spans(turn.text).get("verdict", (len(turn.text), 0))
    return next((math.exp(p) for p, end in zip(turn.logprobs, turn.ends, strict=False) if end > start), None)
