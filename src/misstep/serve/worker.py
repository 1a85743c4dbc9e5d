"""Running jobs. To go on after a crash, the episode is played from the top on what the journal holds."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from misstep.core.errors import UserError, describe
from misstep.core.keys import digest
from misstep.envs.classes import Environments
from misstep.serve import webhooks
from misstep.serve.chat import outcome_of
from misstep.serve.journal import WAITING, Journal
from misstep.serve.pair import Runtime, task_for
from misstep.types.episode import PERSON, Observation, Prompt, Stop, Turn
from misstep.types.protocols import Boundless, Environment, Invocation, Paused, Policy, Request, Unavailable

POLL_SECONDS = 0.2
WEBHOOK_TRIES, LONGEST_WAIT = 36, 3600.0
"""A webhook's tries last about a day in all."""
OUTAGES = 5
log = logging.getLogger(__name__)


class Worker:
    def __init__(self, runtime: Runtime, environments: Environments) -> None:
        self._runtime, self._environments, self._settings = runtime, environments, runtime.config.serve
        webhooks.secret_of(self._settings)
        self.journal = Journal(self._settings.jobs)

    async def run(self) -> None:
        lease, running = self._settings.lease_seconds, set[asyncio.Task[None]]()
        async with asyncio.TaskGroup() as group:
            for tick in count():
                try:
                    while len(running) < max(1, self._settings.workers) and (
                        taken := self.journal.take(lease)
                    ):
                        running.add(task := group.create_task(self._hold(*taken)))
                        task.add_done_callback(running.discard)
                    if tick % 5 == 0:
                        self.journal.sweep()
                except Unavailable as error:
                    log.warning("%s", error)
                    await asyncio.sleep(lease)
                await asyncio.sleep(POLL_SECONDS)

    async def _hold(self, job: str, lease: int) -> None:
        """Renew a job's lease while working on it. If this fails, it runs out and the job is taken again."""
        seconds, work = self._settings.lease_seconds, asyncio.create_task(self._advance(job))
        try:
            while not (await asyncio.wait([work], timeout=seconds / 3))[0]:
                self.journal.hold(job, lease, seconds)
            self.journal.hold(job, lease, wait := work.result())
            if not wait:
                self.journal.close(job)
        except Exception as error:
            log.warning("%s: %s", job, describe(error))
        finally:
            work.cancel()

    async def _advance(self, job: str) -> float:
        """Work on a job, and return the seconds until it needs a worker again, or 0."""
        journal = self.journal
        if journal.is_due(job, halts := journal.series(job, "halt")):
            try:
                halt = await self._play(job, halts)
            except Exception as error:  # One job's failure must not come back for ever.
                outages = len(journal.series(job, "outage"))
                if isinstance(error, Unavailable) and outages < OUTAGES:
                    journal.add(job, f"outage/{outages}")
                    return 2.0**outages
                halt = {"state": "failed", "error": str(error)}
            journal.add(job, f"halt/{len(halts)}", halt)
        return await self._announce(job)

    async def _play(self, job: str, halts: list[Any]) -> dict[str, Any]:
        asked, runtime = self.journal.get(job, "job"), self._runtime
        answers = {
            halt["about"]: self.journal.get(job, f"answer/{number}") for number, halt in enumerate(halts)
        }
        play = _Play(self.journal, job, answers)
        task = task_for(asked["goal"], asked["setup"], asked["tags"], asked.get("system", ""))
        if self.journal.get(job, "cancel") and not self.journal.get(job, "begun/0/0"):
            return {"state": "cancelled", "steps": []}
        policies = {role: _Replayed(play, policy) for role, policy in runtime.policies.items()}
        async with self._environments.open(task) as env:
            tools = _Journalled(play, env)
            episode = await runtime.run(
                runtime.spec(task, key=job), tools, policies | {PERSON: _Person(play)}
            )
        if episode.stop is Stop.BROKEN:
            raise Unavailable(episode.excluded)
        shown = {"number", "tool", "arguments", "status", "result", "error"}
        steps = {"steps": [step.model_dump(mode="json", include=shown) for step in episode.steps]}
        if episode.stop is not Stop.PAUSED:
            return {"state": "done"} | outcome_of(episode) | steps
        return play.halt | steps

    async def _announce(self, job: str) -> float:
        """Send each halt's webhook in order, and return the seconds until the next try, or 0.

        A webhook may arrive twice, and has the same id if so.
        """
        journal, asked = self.journal, self.journal.get(job, "job")
        for number, halt in enumerate(journal.series(job, "halt") if asked["webhook"] else ()):
            if journal.get(job, f"sent/{number}"):
                continue
            data, tries = (
                {"id": job, "goal": asked["goal"]} | halt,
                len(journal.series(job, f"tried/{number}")),
            )
            is_sent = False
            with suppress(UserError):  # Its host is no longer allowed.
                is_sent = await webhooks.deliver(asked["webhook"], f"{job}-{number}", data, self._settings)
            if not is_sent and tries + 1 < WEBHOOK_TRIES:
                journal.add(job, f"tried/{number}/{tries}")
                return min(2.0**tries, LONGEST_WAIT)
            if not is_sent:
                log.warning("%s: its webhook was not accepted in %d tries.", job, WEBHOOK_TRIES)
            journal.add(job, f"sent/{number}")
        return 0


@dataclass
class _Play:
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
class _Replayed:
    play: _Play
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
class _Person(Boundless):
    play: _Play

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        [request] = requests
        answer = self.play.ask(f"turn/{request.key}", request.prompt[-1]["content"])
        return [Turn(role=PERSON, prompt=request.prompt, text=answer["advice"])]


class _Journalled:
    def __init__(self, play: _Play, env: Environment) -> None:
        self.tools, self.messages = env.tools, env.messages
        self._play, self._env, self._numbers = play, env, count()

    async def begin_attempt(self) -> None:
        await self._env.begin_attempt()

    def copy(self) -> AbstractAsyncContextManager[Environment]:
        return self._env.copy()

    async def run(self, calls: Sequence[Invocation]) -> list[Observation]:
        play, numbered = self._play, {next(self._numbers): call for call in calls}
        seen = {number: self._known(number, call) for number, call in numbered.items()}
        if new := [number for number, observation in seen.items() if observation is None]:
            for number, observation in zip(new, await self._env.run([numbered[n] for n in new]), strict=True):
                seen[number] = play.settle(f"seen/{number}", observation.model_dump(mode="json"))
        return [Observation.model_validate(observation) for observation in seen.values()]

    def _known(self, number: int, call: Invocation) -> Any:
        """Return the call's recorded observation, or None once this worker, and no other, may make it."""
        play, (name, arguments) = self._play, call
        if seen := play.journal.get(play.job, f"seen/{number}"):
            return seen
        for tries in count():
            entry = f"begun/{number}/{tries}"
            if not play.journal.get(play.job, entry):
                play.check_wanted()
            if play.journal.add(play.job, entry):
                return None
            if not self.tools[name].repeatable:
                question = f"A worker stopped during `{name}`. Did the call take effect?"
                answer = play.ask(entry, question, call={"tool": name, "arguments": arguments})
                if answer["happened"]:
                    return play.settle(
                        f"seen/{number}", Observation(result=answer["result"]).model_dump(mode="json")
                    )
        return None
