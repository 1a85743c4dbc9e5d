"""Running jobs. To go on after a crash, the episode is played from the top on what the journal holds."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

from misstep.config.schema import MCP, OPENAPI, Config
from misstep.core.errors import UserError, describe
from misstep.core.keys import digest
from misstep.envs.classes import Environments, PlainEnvironment
from misstep.serve import webhooks
from misstep.serve.chat import outcome_of
from misstep.serve.journal import WAITING, Journal, is_redis
from misstep.serve.pair import Runtime, task_for
from misstep.serve.replay import Journalled, Person, Play, Replayed
from misstep.types.episode import PERSON, Stop
from misstep.types.protocols import Unavailable
from misstep.types.task import Task

POLL_SECONDS = 0.2
WEBHOOK_TRIES, LONGEST_WAIT = 36, 3600.0
"""A webhook's tries last about a day in all."""
OUTAGES = 5
MOST_KEPT = 256
log = logging.getLogger(__name__)


class Worker:
    def __init__(self, runtime: Runtime, environments: Environments) -> None:
        self._runtime, self._environments, self._settings = runtime, environments, runtime.config.serve
        webhooks.secret_of(self._settings)
        self.tools = _name_of_tools(runtime.config)
        self.journal = Journal(self._settings.jobs, self.tools)
        self._is_stopping = False
        self._kept: dict[str, tuple[int, AsyncExitStack, PlainEnvironment]] = {}
        """A job that waits keeps its environment open, with the number of calls that were made on it."""

    def stop(self) -> None:
        """Take no more jobs, so that `run` returns once those under way have finished."""
        self._is_stopping = True

    async def run(self) -> None:
        lease, running = self._settings.lease_seconds, set[asyncio.Task[None]]()
        async with asyncio.TaskGroup() as group:
            for tick in count():
                if self._is_stopping:
                    break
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
        while self._kept:
            await self._kept.popitem()[1][1].aclose()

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
                halt = {"state": "failed", "error": str(error), "steps": journal.steps(job)}
            journal.add(job, f"halt/{len(halts)}", halt)
        return await self._announce(job)

    async def _play(self, job: str, halts: list[Any]) -> dict[str, Any]:
        asked, runtime = self.journal.get(job, "job"), self._runtime
        answers = {
            halt["about"]: self.journal.get(job, f"answer/{number}") for number, halt in enumerate(halts)
        }
        play = Play(self.journal, job, answers)
        task = task_for(asked["goal"], asked["setup"], asked["tags"], asked.get("system", ""))
        if self.journal.get(job, "cancel") and not self.journal.get(job, "begun/0/0"):
            return {"state": "cancelled", "steps": []}
        policies = {role: Replayed(play, policy) for role, policy in runtime.policies.items()}
        async with AsyncExitStack() as held:
            tools = Journalled(play, env := await self._environment(job, task, held))
            episode = await runtime.run(runtime.spec(task, key=job), tools, policies | {PERSON: Person(play)})
            if episode.stop is Stop.BROKEN or (episode.stop is Stop.PAUSED and play.halt["state"] == WAITING):
                self._kept[job] = len(self.journal.steps(job)), held.pop_all(), env
        if len(self._kept) > MOST_KEPT:
            await self._kept.pop(next(iter(self._kept)))[1].aclose()
        if episode.stop is Stop.BROKEN:
            raise Unavailable(episode.excluded)
        shown = {"number", "tool", "arguments", "status", "result", "error"}
        steps = {"steps": [step.model_dump(mode="json", include=shown) for step in episode.steps]}
        if episode.stop is not Stop.PAUSED:
            return {"state": "done"} | outcome_of(episode) | steps
        return play.halt | steps

    async def _environment(self, job: str, task: Task, held: AsyncExitStack) -> PlainEnvironment:
        """Return the job's environment as it was left, unless another worker has gone on since."""
        if job in self._kept:
            calls, stack, env = self._kept.pop(job)
            if calls == len(self.journal.steps(job)):
                held.push_async_exit(stack)
                return env
            await stack.aclose()
        return await held.enter_async_context(self._environments.open(task))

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


def _name_of_tools(config: Config) -> str:
    """Name the tools that a store's jobs are for, alike for every worker that should take them."""
    if config.env == MCP and config.mcp:
        return digest(config.mcp.url, config.mcp.command)
    if config.env == OPENAPI and config.openapi:
        return digest(config.openapi.url)
    file, _, name = config.env.partition(".py")
    if not Path(f"{file}.py").is_file():
        return digest(config.env)
    # Workers on other machines may keep the file in another place.
    store = config.serve.jobs
    return digest(Path(file).name if is_redis(store) else os.path.relpath(file, Path(store).parent), name)
