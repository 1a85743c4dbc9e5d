"""Models, a person and tools that answer from a job's journal, and add to it once it runs out."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import count
from typing import Any

from misstep.core.keys import digest
from misstep.envs.classes import PlainEnvironment
from misstep.serve import job_state
from misstep.serve.journal import WAITING, Journal
from misstep.types.episode import PERSON, Observation, Prompt, Turn
from misstep.types.protocols import Boundless, Environment, Invocation, Paused, Policy, Request


@dataclass
class Play:
    journal: Journal
    job: str
    answers: dict[str, Any]
    """This holds people's answers, by what they were asked about."""

    def __post_init__(self) -> None:
        self.halt: dict[str, Any] = {"state": "cancelled"}

    def check_wanted(self) -> None:
        """Pause if the job was cancelled. Call this before doing anything that is not on record."""
        if self.journal.get(self.job, "cancel"):
            raise Paused

    def ask(self, about: str, question: str, **more: Any) -> Any:
        if not self.answers.get(about):
            is_wanted = not self.journal.get(self.job, "cancel")
            self.halt = (
                {"state": WAITING, "question": question, "about": about} if is_wanted else self.halt
            ) | more
            raise Paused
        return self.answers[about]

    def settle(self, name: str, value: Any) -> Any:
        """Write an entry, and return what the journal then holds: another worker's, if that was first."""
        return value if self.journal.add(self.job, name, value) else self.journal.get(self.job, name)


@dataclass
class Replayed:
    play: Play
    policy: Policy

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        [request], play = requests, self.play
        name = f"turn/{digest(request.role, request.key)}"
        if (kept := play.journal.get(play.job, name)) is None:
            play.check_wanted()
            [turn] = await self.policy.complete(requests)
            kept = play.settle(name, turn.model_dump(exclude={"prompt"}, exclude_defaults=True))
        return [Turn(**kept, prompt=request.prompt)]

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        return self.policy.fits(prompt, max_tokens)

    def length(self, prompt: Prompt) -> int:
        return self.policy.length(prompt)


@dataclass
class Person(Boundless):
    play: Play

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        [request] = requests
        answer = self.play.ask(f"turn/{request.key}", request.prompt[-1]["content"])
        return [Turn(role=PERSON, prompt=request.prompt, text=answer["advice"])]


class Journalled:
    def __init__(self, play: Play, env: PlainEnvironment) -> None:
        self.tools, self.messages = env.tools, env.messages
        self._play, self._env, self._numbers, self._attempts = play, env, count(), count()
        self._start: dict[str, str] | None = None
        self._changes: job_state.Changes = {}

    async def begin_attempt(self) -> None:
        if self._play.journal.add(self._play.job, f"attempt/{next(self._attempts)}"):
            await self._catch_up()
            await self._env.begin_attempt()

    def copy(self) -> AbstractAsyncContextManager[Environment]:
        return self._env.copy()

    async def run(self, calls: Sequence[Invocation]) -> list[Observation]:
        play, numbered = self._play, {next(self._numbers): call for call in calls}
        if not all(play.journal.get(play.job, f"seen/{number}") for number in numbered):
            await self._catch_up()
        seen = {number: self._known(number, call) for number, call in numbered.items()}
        if new := [number for number, observation in seen.items() if observation is None]:
            observations = await self._env.run([numbered[number] for number in new])
            has_written = not self.tools[numbered[new[0]][0]].read_only
            state = (
                {"changes": await job_state.changes_since(self._start or {}, self._env)}
                if has_written
                else {}
            )
            for number, observation in zip(new, observations, strict=True):
                seen[number] = play.settle(f"seen/{number}", observation.model_dump(mode="json") | state)
        for entry in seen.values():
            self._changes = entry.get("changes", self._changes)
        return [Observation.model_validate(observation) for observation in seen.values()]

    async def _catch_up(self) -> None:
        """Bring the environment to where the recorded calls left it, before anything new is done."""
        if self._start is None:
            starts = {name: change["start"] for name, change in self._changes.items()}
            self._start = await job_state.hashes(self._env) | starts
            await job_state.restore(self._changes, self._env)

    def _known(self, number: int, call: Invocation) -> Any:
        """Return the call's recorded observation, or None once this worker, and no other, may make it."""
        play, (name, arguments) = self._play, call
        if seen := play.journal.get(play.job, f"seen/{number}"):
            return seen
        for tries in count():
            entry = f"begun/{number}/{tries}"
            if not play.journal.get(play.job, entry):
                play.check_wanted()
            if play.journal.add(play.job, entry, {"tool": name, "arguments": arguments}):
                return None
            if not self.tools[name].repeatable:
                question = f"A worker stopped during `{name}`. Did the call take effect?"
                answer = play.ask(entry, question, call={"tool": name, "arguments": arguments})
                if answer["happened"]:
                    return play.settle(
                        f"seen/{number}", Observation(result=answer["result"]).model_dump(mode="json")
                    )
        return None
