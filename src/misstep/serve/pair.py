"""A bundle, loaded and ready to work."""

import asyncio
import logging
import threading
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from misstep.agents.agent import Agent
from misstep.agents.loop import Loop
from misstep.agents.memory import Memory
from misstep.agents.native import calls_in
from misstep.agents.spec import RolloutSpec
from misstep.agents.state import EpisodeState
from misstep.backends.endpoints import remote_policies
from misstep.bundle import MEMORY, Manifest, check_review, check_roles, find_bundle, read_manifest
from misstep.config.reader import override, read_config
from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.core.extras import require
from misstep.data.logs.conversations import read_whole
from misstep.data.logs.episodes import last_turn
from misstep.envs.classes import Environments
from misstep.envs.loading import environments_of
from misstep.render.briefs import Briefed
from misstep.serve.call_ids import Recent
from misstep.serve.recording import Recorder
from misstep.types.episode import CRITIC, PLANNER, Attempt, Episode
from misstep.types.messages import ASSISTANT, USER, Message
from misstep.types.protocols import Environment, Halt, Policy
from misstep.types.reflection import Reflection
from misstep.types.routing import Routing
from misstep.types.settings import Format
from misstep.types.task import Task

Result = TypeVar("Result")
log = logging.getLogger(__name__)
V1_EARLIER_TURNS = 3
"""A `plan-v1` bundle is shown no more of a client's turns, so that its answers stay as they were."""
FROM_CONFIG = ("roles", "hierarchy", "memory", "mcp", "openapi", "allow_code", "serve")


def load(bundle: str | Path, *overrides: str, config: str | Path | None = None) -> "Pair":
    """Load a bundle, or a finished run's.

    Args:
        overrides: Settings as on the command line, such as "agent.max_attempts=2".
        config: A file to take endpoints and your own strategy from. A bundle never names code or addresses.
    """
    folder = find_bundle(Path(bundle))
    manifest = read_manifest(folder)
    return Pair(Runtime(folder, settings_for(manifest, Path(config) if config else None, overrides)))


class Pair:
    """A planner and a critic. Calls from several tasks or threads at once are batched."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    def solve(
        self,
        goal: str | Sequence[Any],
        tools: Any,
        *,
        setup: Mapping[str, Any] | None = None,
        system: str = "",
    ) -> Episode:
        """Run the agent. The episode has the `answer`, `reply` and `status`, and the trace as `messages`.

        Args:
            goal: The user's request, or a conversation of OpenAI messages that ends in one.
            system: A system prompt, in place of the bundle's.
            tools: A list of functions or an object, used as they are. Or a class or "path.py:name", which
                is made anew and reset with `setup`.
        """
        return run_to_end(self._solve(goal, self._runtime.environments(tools), setup, system))

    async def asolve(
        self,
        goal: str | Sequence[Any],
        tools: Any,
        *,
        setup: Mapping[str, Any] | None = None,
        system: str = "",
    ) -> Episode:
        return await self._solve(goal, self._runtime.environments(tools, awaits_in_place=True), setup, system)

    async def _solve(
        self,
        goal: str | Sequence[Any],
        environments: Environments,
        setup: Mapping[str, Any] | None,
        system: str,
    ) -> Episode:
        if isinstance(goal, str):
            task = task_for(goal, setup or {}, system=system)
        else:
            turn = _last_turn(goal, "answered")
            if len(turn.messages) > turn.opening + 1:
                raise UserError("These messages go on after the user's last one. End them there.")
            task = task_for(turn.task.goal, setup or {}, system=system or turn.system)
            task.messages = turn.context
        async with environments.open(task) as env:
            return await self._runtime.run(self._runtime.spec(task), env)

    def review(self, messages: Sequence[Any]) -> Reflection:
        """Return the critic's verdict on the last user turn of any agent's OpenAI or Anthropic messages."""
        return run_to_end(self.areview(messages))

    async def areview(self, messages: Sequence[Any]) -> Reflection:
        return (await self._runtime.review(_last_turn(messages, "reviewed"))).reflections[-1]

    def graph(self, tools: Any = None, *, hand_over: bool = False) -> Any:
        """Return a LangGraph `StateGraph` of the planner, the executor and the critic, ready to compile.

        Args:
            tools: A list of functions or an object. A run's `configurable["tools"]` takes its place.
            hand_over: Interrupt for a person's advice when stuck. It needs a checkpointer.
        """
        require("langgraph")
        from misstep.serve.graph import build_graph

        return build_graph(self._runtime, tools, hand_over)


class Runtime:
    def __init__(self, bundle: Path, config: Config) -> None:
        self.config, self.manifest = config, read_manifest(bundle)
        self.loop = Loop(config)
        self.known = {tool.name: tool for tool in self.manifest.tools}
        self.batcher: Any = None
        self.recent = Recent()
        remote = remote_policies(config)
        self.policies: dict[str, Policy] = {**remote}
        for role, endpoint in config.roles.items():
            if endpoint.trained and role in self.manifest.probes:
                run_to_end(remote[role].check_adapter(self.manifest.probes[role]))
        self._recorder = Recorder(Path(config.serve.record)) if config.serve.record else None
        self._bundle, self._thread = bundle, threading.local()
        local = [role for role in self.loop.strategy.roles if role not in config.roles]
        check_roles(bundle, self.manifest, local)
        check_review(bundle, self.manifest, config, local)
        if self.manifest.untrained or self.manifest.without_critic:  # `review` may still ask for the critic.
            local = [role for role in self.manifest.roles if role not in config.roles]
        if local:
            from misstep.backends.batcher import Batcher  # Only this needs torch.

            self.batcher = Batcher(config, {role: bundle / role for role in local})
            self.policies |= self.batcher.policies
            if self.manifest.untrained and PLANNER in local and config.format is not Format.NATIVE:
                self.policies[PLANNER] = Briefed(self.policies[PLANNER], PLANNER)

    def environments(self, tools: Any, awaits_in_place: bool = False) -> Environments:
        environments = environments_of(tools, self.config)
        environments.studied, environments.awaits_in_place = self.known, awaits_in_place
        return environments

    def spec(self, task: Task, **changes: Any) -> RolloutSpec:
        spec = RolloutSpec(
            task, calibration=self.manifest.calibration, routing=self.manifest.routing or Routing()
        )
        if self.loop.strategy.remembers:
            spec = replace(spec, lessons=self._memory().recall(task, self.config, own=True))
        return replace(spec, **changes)

    def task_in(self, turn: Episode) -> Task:
        """Return the task that a client's conversation has come to."""
        starts = [place for place, message in enumerate(turn.context) if message.role == USER]
        is_capped = self.config.format is Format.PLAN_V1 and len(starts) > V1_EARLIER_TURNS
        task = Task(goal=turn.task.goal, system=turn.system)
        task.messages = turn.context[starts[-V1_EARLIER_TURNS] :] if is_capped else turn.context
        return task

    async def run(
        self, spec: RolloutSpec, env: Environment, policies: Mapping[str, Policy] | None = None
    ) -> Episode:
        episode = await self.loop.run(spec, env, policies or self.policies)
        self.keep(episode, env)
        return episode

    def keep(self, episode: Episode, env: Environment) -> None:
        """Remember and record an episode that has ended, where the config asks for that."""
        # A lesson quotes its goal, and would show one user's to the next.
        if episode.has_ended and self.loop.strategy.remembers and self.config.memory.path:
            try:
                self._memory().remember([episode])
            except UserError as error:  # The user's work is done, and must still be reported to them.
                log.warning("%s", error)
        if episode.has_ended and self._recorder:
            self._recorder.add(episode, env.tools.values())

    async def review(self, logged: Episode) -> Episode:
        if CRITIC not in self.policies:
            raise UserError(f"{self._bundle} has no critic. Train with a `strategy` that has one.")
        for step in logged.steps:
            if known := self.known.get(step.tool):
                step.read_only, step.routine = known.read_only, known.routine
        async with self.environments([]).open(task := self.task_in(logged)) as env:
            state = EpisodeState(self.spec(task, begun=logged), env, self.policies, self.config)
        state.episode.attempts = state.episode.attempts or [Attempt(index=0)]
        if state.is_native and logged.reply:  # The critic was trained to read a reply as the last step.
            ending = Message(ASSISTANT, logged.reply)
            await state.run(calls_in(ending, False, state), message=ending)
        try:
            await Agent(state).critique()
        except Halt as halt:
            raise UserError(f"These messages cannot be reviewed: {halt}.") from None
        return state.episode

    def _memory(self) -> Memory:
        """Return this thread's connection to the memory.

        A new file starts from the bundle's, which is never written to.
        """
        if not hasattr(self._thread, "memory"):
            path = self.config.memory.path
            memory = self._thread.memory = Memory(Path(path) if path else None)
            if not len(memory) and (self._bundle / MEMORY).exists():
                memory.load(self._bundle / MEMORY)
        return self._thread.memory


def settings_for(manifest: Manifest, config_file: Path | None, overrides: Iterable[str]) -> Config:
    """Return the config to serve a bundle with.

    Code to load and addresses to call come only from the user, never from a bundle.
    """
    config = manifest.as_config()
    config.strategy = "" if ":" in manifest.strategy else manifest.strategy
    if config_file:
        given = read_config(config_file)
        config = config.model_copy(update={key: getattr(given, key) for key in FROM_CONFIG})
        config.strategy = config.strategy or given.strategy
    config = override(config, list(overrides))
    if not config.strategy:
        raise UserError(
            f"This bundle was trained with your own strategy, {manifest.strategy}. "
            "Add strategy=path.py:name, or --config."
        )
    if config.model != manifest.model and not Path(config.model).is_dir():
        raise UserError(
            f"This bundle was trained on {manifest.model}, not {config.model}. Set `model` only to a folder "
            "that holds that model."
        )
    return config


def _last_turn(messages: Sequence[Any], purpose: str) -> Episode:
    dumped = [message.model_dump() if hasattr(message, "model_dump") else message for message in messages]
    try:
        return last_turn(read_whole(dumped))
    except ValueError as error:
        raise UserError(f"These messages cannot be {purpose}: {error}.") from None


def task_for(goal: str, setup: Mapping[str, Any], tags: Sequence[str] = (), system: str = "") -> Task:
    if not goal.strip():
        raise UserError("The goal is empty. Say what the agent should do.")
    return Task(goal=goal, setup=dict(setup), tags=list(tags), system=system, place="setup")


def run_to_end(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine to its end, even where an event loop is already running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()
