"""What an agent's moves work on: the record, the tools, the models, and the round that is under way."""

import copy
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

from misstep.agents.discovery import Shelf
from misstep.agents.spec import RolloutSpec
from misstep.agents.transcript import Question, Transcript
from misstep.agents.user import SimulatedUser
from misstep.agents.weighing import change_confidence, lets_run
from misstep.config.schema import Config
from misstep.envs.executor import Executor
from misstep.render.critic import HOLD, RUN, change_prompts, checklist_prompts
from misstep.render.log import Log
from misstep.types.episode import (
    CRITIC,
    LARGE,
    PLANNER,
    Attempt,
    Episode,
    Step,
    Stop,
    Turn,
    ending_message,
    messages_of,
    result_message,
)
from misstep.types.messages import TOOL, Message, Status
from misstep.types.plan import Plan
from misstep.types.protocols import Environment, Halt, Policy, Watcher
from misstep.types.reflection import Cause, Reflection, checklist_pattern
from misstep.types.routing import HANDED_OVER, LARGE_ROUTE, plan_probability
from misstep.types.settings import AgentSettings, Format, ReviewTime
from misstep.types.task import Task

WORDS_FOR_AN_ITEM, VERDICT_TOKENS = 4, 4
IDLE_TURNS = 20
"""After this many turns in a row with nothing run, a strategy is taken to be going round in circles."""


@dataclass(frozen=True)
class Round:
    """A round is one run of a strategy, with its own attempts: on the task, a milestone, or a hand-over."""

    start: int = 0
    """This is the index of the round's first attempt."""
    advice: Reflection | None = None
    """This advice is for the round's first plan."""
    milestones: tuple[str, ...] = ()
    """These are the milestones up to its own, if the goal was split."""
    is_partial: bool = False
    cast: Mapping[str, str] = field(default_factory=dict)
    """The cast says who stands in for a role."""


class EpisodeState:
    def __init__(
        self,
        spec: RolloutSpec,
        env: Environment,
        policies: Mapping[str, Policy],
        config: Config,
        watcher: Watcher | None = None,
    ) -> None:
        settings, self.log = config.agent, Log(spec.format or config.format, config.agent)
        # A strategy can reach all this, so it holds nothing of the task but its goal.
        self.goal, self.settings, self.calibration = spec.task.goal, settings, spec.calibration
        task = Task(goal=self.goal)
        self.episode = Episode(id=spec.key, task=task, faults=spec.faults, format=self.log.format)
        system = "" if self.log.format is Format.PLAN_V1 else spec.task.system or config.system
        self.episode.begin(system, env.messages)
        self.user = SimulatedUser(spec.task.user)
        self.episode.lessons = None if spec.lessons is None else list(spec.lessons)
        self.transcript = Transcript(replace(spec, task=task), self.episode, policies, settings)
        self.executor = Executor(env, self.episode.steps, watcher, self._before_change)
        self.reviews_changes = (spec.review or settings.review) != ReviewTime.AFTER
        self.shelf = Shelf(env.tools, settings.max_tools, (self.goal,))
        self.round = Round(advice=spec.hint)
        if spec.lessons and self.log.format is not Format.PLAN_V1:
            self.round = Round(advice=Reflection(cause=Cause.MISSING_STEP, advice=spec.lessons[0]))
        self.plan_threshold, self.change_threshold, self.may_screen = 0.0, 0.0, False
        self._hosted = {role for role, endpoint in config.roles.items() if not endpoint.trained}
        self.strict = settings.constrained and spec.is_whole
        self._is_whole, self._is_open = spec.is_whole, False
        self._idle_since: int | None = None
        self.episode.checklist = spec.checklist and self.transcript.charged(spec.checklist.model_copy())
        self.episode.asides = [self.transcript.charged(turn.model_copy()) for turn in spec.asides]
        if begun := spec.begun:
            self.episode.messages += begun.messages[begun.opening + 1 :]
            self.episode.steps += begun.steps
            self.episode.attempts += [Attempt(index=attempt.index) for attempt in begun.attempts]
            self.shelf = self.shelf.keeping(step.tool for step in begun.steps if step.ok)

    @asynccontextmanager
    async def fork(self, key: str, temperature: float) -> AsyncIterator["EpisodeState"]:
        """Fork the state onto a copy of the environment. What the fork spends is charged to this one."""
        async with self.executor.env.copy() as env:
            twin, episode = copy.copy(self), self.episode
            copies = {
                name: list(getattr(episode, name))
                for name in ("messages", "turns", "steps", "attempts", "reflections")
            }
            twin.episode = episode.model_copy(update=copies)
            twin.transcript = self.transcript.fork(twin.episode, key, temperature)
            twin.executor, twin._is_open = Executor(env, twin.episode.steps), False
            twin.plan_threshold = 0.0
            yield twin

    @property
    def is_native(self) -> bool:
        return self.log.format is Format.NATIVE

    @property
    def attempts(self) -> list[Attempt]:
        """Return the attempts of this round."""
        return self.episode.attempts[self.round.start :]

    @property
    def may_search(self) -> bool:
        """Return whether to search. Training needs the policy's own samples, and a replay has its turns."""
        return self._is_whole and self.transcript.is_live and self.transcript.has(CRITIC)

    @property
    def screens(self) -> bool:
        """Return whether the small critic reads the large planner's last attempt before the large one."""
        is_unread = bool(self.round.cast and self.attempts) and self.attempts[-1].critic_turn is None
        speaks = self.transcript.offers if self.may_screen else self.transcript.is_scripted
        return is_unread and speaks(CRITIC)

    def playing(self, role: str) -> str:
        return self.round.cast.get(role, role)

    def settings_of(self, role: str) -> AgentSettings:
        """Return a role's prompt settings. A hosted model was not trained to do without descriptions."""
        return (
            self.settings.model_copy(update={"tool_detail": "full"})
            if role in self._hosted
            else self.settings
        )

    async def ask(self, question: Question) -> Turn:
        self._idle_since = len(self.episode.turns) if self._idle_since is None else self._idle_since
        if len(self.episode.turns) - self._idle_since >= IDLE_TURNS:
            raise Halt(Stop.LOOPING, f"{IDLE_TURNS} turns in a row ran nothing")
        return await self.transcript.ask(question)

    async def checklist(self, role: str = CRITIC) -> str:
        """Return what the role reads off the goal alone. Each critic writes its own, once."""
        episode = self.episode
        known = [
            turn
            for turn in [episode.checklist, *episode.asides]
            if turn and turn.role == role and not turn.about
        ]
        if known:
            return known[0].text
        forms = checklist_prompts(self.log, episode)
        pattern = checklist_pattern(len(self.goal.split()) // WORDS_FOR_AN_ITEM)
        question = Question(role, forms, self.settings.max_reflection_tokens, pattern=pattern)
        turn = await self.transcript.ask_aside(question, "checklist")
        if turn and role == CRITIC:
            episode.checklist = turn
        elif turn:
            episode.asides.append(turn)
        return turn.text if turn else ""

    async def _before_change(self, change: Step) -> bool:
        """Return whether the change is held. In place of a doubtful first one, hand the task over."""
        episode, is_held = self.episode, await self._holds(change)
        if self.round.cast or episode.change_confidence is not None or not episode.is_untouched:
            return is_held
        episode.change_confidence = change_confidence(episode, change, self.calibration)
        is_doubted = episode.route == HANDED_OVER or episode.change_confidence < self.change_threshold
        if is_doubted and self.transcript.skip_to(LARGE[PLANNER]):
            episode.route = HANDED_OVER
            raise Halt(Stop.ESCALATED, "the planner was unsure of its first change")
        return is_held

    async def _holds(self, change: Step) -> bool:
        """Return whether the critic holds the change back. So it does with any that it could not review."""
        episode, key = self.episode, change.key
        if not (turn := next((turn for turn in episode.asides if turn.about == key), None)):
            if not (self.reviews_changes and self.transcript.consults(CRITIC)) or self.round.cast:
                return False
            with suppress(Halt):  # The budget is spent, and the next move will say so.
                checklist = await self.checklist() if self.settings.checklist_first else ""
                forms = change_prompts(self.log, episode, change, checklist)
                question = Question(CRITIC, forms, VERDICT_TOKENS, pattern=f"{RUN}|{HOLD}")
                turn = await self.transcript.ask_aside(question, key)
            turn = (turn or Turn(role=CRITIC, text="")).model_copy(update={"about": key})
            episode.asides.append(turn)
        return not lets_run(episode, turn, self.calibration)

    async def begin_attempt(self, turn: int | None) -> None:
        self.check_attempts()
        self.transcript.check_time()
        self._check_first_plan()
        await self.end_attempt()
        milestone = self.round.milestones[-1] if self.round.is_partial else ""
        self.episode.attempts.append(
            Attempt(index=len(self.episode.attempts), turn=turn, milestone=milestone)
        )
        self._is_open = True
        await self.executor.begin()

    async def run(self, plan: Plan, turn: int | None = None, message: Message | None = None) -> Plan:
        """Run calls as part of the last attempt, and return those that failed or never ran.

        `message` is the native reply that made them.
        """
        executor, log = self.executor, self.episode.steps
        first, made, self._idle_since = len(log), executor.tool_calls, len(self.episode.turns)
        try:
            unfinished = await executor.extend(plan, self.episode.attempts[-1].index)
        except Halt:  # The large model is shown the look-ups, and not the change that was doubted.
            self.episode.messages += messages_of(log[first:])
            raise
        finally:
            self.episode.cost.tool_calls += executor.tool_calls - made
            for step in log[first:]:
                step.turn = turn
            self.shelf = self.shelf.keeping(step.tool for step in log[first:] if step.ok)
        self.episode.messages += (
            _answered(message, plan, log[first:]) if message else messages_of(log[first:])
        )
        if any(step.done for step in log[first:]):
            raise Halt(Stop.ENDED, "the environment ended the episode")
        return unfinished

    def hear(self, *messages: Message) -> None:
        """Add messages in which nothing was run, such as a question and the user's answer."""
        self.episode.messages += messages
        self._idle_since = len(self.episode.turns)

    async def end_attempt(self) -> None:
        """Close the open attempt.

        That waits for the next or the episode's end, as later turns may add to it.
        """
        if self._is_open:
            self._is_open = False
            await self.executor.end()

    def check_attempts(self) -> None:
        if (made := len(self.attempts)) >= self.settings.max_attempts:
            raise Halt(Stop.OUT_OF_ATTEMPTS, f"not solved in {made} attempts")

    def check_review(self) -> None:
        """Halt after a review with no verdict, since a repair might undo or repeat work that was right.

        An error before any change needs no verdict. Training goes on too, and a replay follows its record.
        """
        episode = self.episode
        review = episode.reflection_on(self.attempts[-1]) if self.attempts else None
        if (
            not review
            or review.verdict
            or not self._is_whole
            or self.transcript.is_to_come(self.playing(PLANNER))
        ):
            return
        if not episode.has_erred(self.attempts[-1]) or any(step.may_have_written for step in episode.steps):
            raise Halt(Stop.ESCALATED, "the critic's review could not be read")

    def _check_first_plan(self) -> None:
        """Escalate an unlikely first plan before it runs, since some side effects cannot be undone."""
        episode, least, self.plan_threshold = self.episode, self.plan_threshold, 0.0
        if plan_probability(episode) < least and self.transcript.offers(LARGE[PLANNER]):
            # As a record, this is the large route with a call on the side, and it replays as that.
            episode.route, episode.asides, episode.turns = LARGE_ROUTE, episode.asides + episode.turns, []
            raise Halt(Stop.ESCALATED, "the planner was unsure of its first plan")

    def check_progress(self) -> None:
        """Halt before another attempt is planned, if none is left or the last one repeated an earlier one."""
        self.check_attempts()
        self.check_review()
        made = [_calls(self.episode.steps_of(attempt)) for attempt in self.attempts]
        # A retry is meant to repeat itself; a new plan is not.
        if made and made[-1] in made[:-1] and self.attempts[-1].turn is not None:
            raise Halt(Stop.LOOPING, "two attempts made the same calls")


def _calls(steps: list[Step]) -> list[tuple[str, str]]:
    return [(step.action, step.error) for step in steps]


def _answered(message: Message, plan: Plan, steps: list[Step]) -> list[Message]:
    """Return a native reply, followed by a result for each of its calls."""
    if not message.calls:
        return [replace(ending_message(steps[0], message.text), turn=message.turn)]
    results = {step.number: result_message(step) for step in steps}
    calls = [replace(made, id=str(call.number)) for made, call in zip(message.calls, plan, strict=True)]
    skipped = Message(TOOL, "not run, since an earlier call failed", status=Status.INVALID)
    return [
        replace(message, calls=calls),
        *(results.get(c.number, replace(skipped, name=c.tool)) for c in plan),
    ]
