"""Where an episode's turns come from: a script while it lasts, then models, for as long as the budget does.

An episode's record is the agent's whole state. To fork or resume, the strategy is run again from the
top with the recorded turns as a script, and it goes on from wherever the script ends.
"""

import copy
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from misstep.agents.spec import RolloutSpec
from misstep.core.keys import digest
from misstep.types.cost import price_of
from misstep.types.episode import PERSON, PLANNER, SOLVER, Episode, Prompt, Stop, Turn
from misstep.types.messages import Message, content_of
from misstep.types.protocols import Halt, Paused, Policy, Recording, Request
from misstep.types.settings import AgentSettings
from misstep.types.task import Task

REDRAWS = (1.0, 1.0, 1.0, 1.2, 1.2, 1.4, 1.4, 1.6)
"""A plan that has not been tried is looked for at these temperatures."""


@dataclass(frozen=True)
class Question:
    role: str
    forms: Iterable[Prompt]
    """These are the prompt in full, then ever more compact."""
    max_tokens: int
    enough: Callable[[str], bool] | None = bool
    pattern: str = ""
    strict: bool = False
    stepwise: bool = False
    continues: bool = False
    accept: Callable[[Turn], bool] | None = None
    """Sampling goes on until a reply passes this."""


class Transcript:
    def __init__(
        self, spec: RolloutSpec, episode: Episode, policies: Mapping[str, Policy], settings: AgentSettings
    ) -> None:
        self._spec, self._episode, self._policies, self._settings = spec, episode, policies, settings
        self._script = deque(spec.script)
        self._foreseen: deque[Turn] = deque()
        self._started = time.monotonic()

    def fork(self, episode: Episode, key: str, temperature: float) -> "Transcript":
        twin = copy.copy(self)
        twin._spec = replace(self._spec, key=digest(self._spec.key, key), temperature=temperature)
        twin._episode, twin._script, twin._foreseen = episode, deque(), deque()
        return twin

    @property
    def is_live(self) -> bool:
        """Return whether a model would write the next turn."""
        return not self._script and not self._is_over

    def has(self, role: str) -> bool:
        return role in self._policies or self.is_to_come(role)

    def is_to_come(self, role: str) -> bool:
        """Return whether the role has a turn in what is left of the script."""
        return any(turn.role == role for turn in self._script)

    def offers(self, role: str) -> bool:
        """Return whether a role that need not speak would speak now. In training, none does."""
        return self.is_scripted(role) or self.consults(role)

    def consults(self, role: str) -> bool:
        """Return whether the role's model may be asked now, which it is not in training or a replay."""
        return self.is_live and self._spec.is_whole and role in self._policies

    def joins(self, role: str) -> bool:
        """Return whether a role would speak now within an attempt, in training too."""
        return self.is_scripted(role) if self._script else role in self._policies

    def is_scripted(self, *roles: str) -> bool:
        return bool(self._script) and self._script[0].role in roles

    def skip_to(self, role: str) -> bool:
        """If the role can speak, drop the script's turns before its first. Return whether it can."""
        if not (self.is_to_come(role) or (self._spec.is_whole and role in self._policies)):
            return False
        while self._script and not self.is_scripted(role):
            self._script.popleft()
        return True

    def is_recorded(self, role: str) -> bool:
        """Return whether the role's turns come from a log."""
        if self.is_scripted(role):
            return self._script[0].is_replayed
        return self.consults(role) and isinstance(self._policies[role], Recording)

    def recorded(self, role: str, task: Task) -> Iterator[Turn]:
        """Add the turns of the role's log to the episode, one at a time."""
        if not self._script and isinstance(policy := self._policies.get(role), Recording):
            self._script.extend(policy.turns_for(task))
        while self.is_scripted(role):
            self._episode.turns.append(self.charged(self._script.popleft().model_copy()))
            yield self._episode.turns[-1]

    def written_plan(self, continues: bool = False) -> str | None:
        """Return the next turn if it is a plan that the script's author wrote, and no model did."""
        if not continues:
            self.skip_rest()
        if not self.is_scripted(PLANNER):
            return None
        turn = self._script[0]
        is_recorded = turn.prompt or turn.prompt_tokens or turn.stepwise or turn.message
        return None if is_recorded or turn.continues != continues else turn.text

    def rewrite(self, first: str, role: str, rest: Sequence[str], message: Message | None = None) -> None:
        """Replace the written plan with the turns in which this strategy and format would have said it."""
        self._script[0] = Turn(role=PLANNER, text=first, message=message, continues=self._script[0].continues)
        for place, text in enumerate(rest, 1):
            self._script.insert(place, Turn(role=role, text=text, continues=True))

    def foresee(self, turns: Sequence[Turn]) -> None:
        """Queue replies that are paid for already.

        Each stands only if it is asked the same question again.
        """
        self._foreseen = deque(turns)

    async def ask(self, question: Question) -> Turn:
        role, index = question.role, len(self._episode.turns)
        if not question.continues:
            self.skip_rest()
            if self._is_over:
                raise Paused
        scripted = self._script.popleft() if self._script else None
        if scripted and (scripted.role, scripted.continues) != (role, question.continues):
            raise Paused(f"turn {index + 1} was recorded for the {scripted.role}, not the {role}")
        policy = self._policies.get(role) or (self._policies.get(PLANNER) if role == SOLVER else None)
        prompt = self._fitted(question, policy)
        if prompt is None:
            hint = "; set `agent.max_tools`" if role == PLANNER and not self._settings.max_tools else ""
            raise Halt(Stop.OUT_OF_CONTEXT, f"the {role}'s prompt does not fit in the model's context{hint}")
        if scripted:
            turn = self.charged(scripted.model_copy(update={"prompt": scripted.prompt or prompt}))
        elif self._foreseen and (self._foreseen[0].role, self._foreseen[0].prompt) == (role, prompt):
            turn = self._foreseen.popleft()
        elif policy:
            self._foreseen.clear()
            if (avoid := self._spec.avoid) and index == len(self._spec.script):
                question = replace(question, accept=lambda t: content_of(t.text, t.message) not in avoid)
            turn = await self._sample(policy, question, prompt, self._spec.temperature, index)
        else:
            raise Paused(f"it is the {role}'s turn")
        turn.stepwise, turn.continues = question.stepwise, question.continues
        self._episode.turns.append(turn)
        return turn

    async def ask_aside(self, question: Question, key: str) -> Turn | None:
        """Ask for a greedy reply outside the episode's turns, so that its forks agree.

        A replay needs none.
        """
        policy = self._policies.get(question.role)
        prompt = self._fitted(question, policy) if policy and self.is_live else None
        return await self._sample(policy, question, prompt, 0.0, key) if policy and prompt else None

    def charged(self, turn: Turn) -> Turn:
        cost, settings = self._episode.cost, self._settings
        if turn.role == PERSON:  # The wait for them is not the agent's time.
            self._started = time.monotonic()
            return turn
        if not turn.model:
            prices = settings.input_price, settings.output_price
            turn.price = price_of(turn.prompt_tokens, turn.completion_tokens, *prices)
        cost.add_call(turn.prompt_tokens, turn.completion_tokens)
        cost.remote_calls += bool(turn.model)
        cost.money += turn.price
        return turn

    def check_time(self) -> None:
        """Halt at the time limit, except in training or a replay, which must not depend on the clock."""
        limit = self._settings.max_seconds
        if limit and self._spec.is_whole and not self._script and time.monotonic() - self._started >= limit:
            raise Halt(Stop.OUT_OF_BUDGET, f"not solved in {limit:g} seconds")

    def _check_spending(self) -> None:
        cost, settings = self._episode.cost, self._settings
        if settings.max_tokens and cost.tokens >= settings.max_tokens:
            raise Halt(Stop.OUT_OF_BUDGET, f"not solved in {settings.max_tokens} tokens")
        if settings.max_cost and cost.money >= settings.max_cost:
            raise Halt(Stop.OUT_OF_BUDGET, f"not solved at a cost of {settings.max_cost:g}")
        self.check_time()

    @property
    def _is_over(self) -> bool:
        limit = self._spec.max_turns
        return limit is not None and sum(not turn.continues for turn in self._episode.turns) >= limit

    def skip_rest(self, role: str | None = None) -> None:
        """Drop what the script had left of an attempt that ended sooner this time, or one role's part."""
        while self._script and self._script[0].continues and role in (None, self._script[0].role):
            self._script.popleft()

    def _fitted(self, question: Question, policy: Policy | None) -> Prompt | None:
        """Return the fullest form within the budget, or else the shortest that the model can read at all."""
        budget, readable = self._settings.max_prompt_tokens, None
        for form in question.forms:
            if not policy or policy.fits(form, question.max_tokens):
                readable = form
                if not (policy and budget) or policy.length(form) <= budget:
                    break
        return readable

    async def _sample(
        self, policy: Policy, asked: Question, prompt: Prompt, temperature: float, key: int | str
    ) -> Turn:
        """Sample a turn. Replies that are not accepted still count in the cost."""
        key, role = digest(self._spec.key, key), asked.role
        first = Request(role, prompt, asked.max_tokens, temperature, key, asked.enough, asked.pattern)
        redraws = (replace(first, temperature=t, key=digest(key, draw)) for draw, t in enumerate(REDRAWS))
        for request in redraws if asked.accept else [first]:
            if role != PERSON:
                self._check_spending()
            [turn] = await policy.complete([replace(request, strict=asked.strict)])
            self.charged(turn)
            if not asked.accept or asked.accept(turn):
                return turn
        raise Halt(Stop.LOOPING, f"{len(REDRAWS)} samples gave no new plan")
