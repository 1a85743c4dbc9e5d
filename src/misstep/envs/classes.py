"""A plain class as an environment: `reset` makes fresh state, and public methods are tools."""

import asyncio
import copy
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from misstep.core import limits
from misstep.core.errors import UserError, describe, suggest
from misstep.core.values import as_data, as_json, shorten
from misstep.data.results import observation_of, observation_of_raised
from misstep.envs.alignment import aligned, check_arguments
from misstep.envs.executor import Executor
from misstep.envs.methods import MethodFinder
from misstep.envs.modules import Functions, state_globals
from misstep.envs.schema import Method, finished
from misstep.envs.state import attributes_of, comparable, holds_unreadable, state_of
from misstep.envs.worker import Worker
from misstep.render.shortening import shorten_result
from misstep.types.episode import Observation, Step, messages_of
from misstep.types.messages import USER, Message, Status
from misstep.types.plan import parse_plan
from misstep.types.protocols import Invocation, Unavailable
from misstep.types.task import Task
from misstep.types.tools import ENDINGS, Tool

MAX_RESULT_CHARS = 100_000
log = logging.getLogger(__name__)


class Environments:
    """This opens a fresh instance of the user's class for each episode."""

    def __init__(self, factory: Callable[[], Any], timeout: float, align: bool = True) -> None:
        self.name = getattr(factory, "__name__", "the environment")
        self.factory = factory
        self.timeout, self.align = timeout, align
        self.allows_code = False
        self.keeps_time = False
        """The environment's calls time themselves out, since they may first have to wait their turn."""
        self.awaits_in_place = False
        """Async tools run on the caller's own event loop."""
        self.is_live = False
        """The calls are made once, for a real user."""
        self.must_rebuild = False
        """Calls will be made many times, and the user has not said that they can do no harm."""
        self.is_rebuilt = True
        """Whatever a call changes is gone in the next episode."""
        self.is_shared = False
        """Instances share their state, so only one may be open at a time."""
        self.studied: dict[str, Tool] = {}
        """These are the tools as a check or a bundle knows them, with what solutions have shown of each."""
        self.methods = MethodFinder()

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator["PlainEnvironment"]:
        env = PlainEnvironment(self)
        try:
            await env.start(task)
            yield env
        finally:
            await env.close()

    def note_outside_effects(self, tool: str) -> None:
        """Refuse a tool whose effects outlast an episode, unless the user allows them."""
        self.is_rebuilt = False
        if self.must_rebuild:
            raise UserError(
                f"Training calls tools thousands of times, and {self.name} has no `reset` and no state that "
                f"`{tool}` could be seen to change. Add a `reset` that makes fresh state, mark tools that "
                "only read with @misstep.tool(read_only=True), or set `allow_side_effects: true` if those "
                "calls can do no harm."
            )


class PlainEnvironment:
    """The instance is made, called and closed on one thread, as SQLite connections and the like require."""

    def __init__(self, source: Environments) -> None:
        self.tools: dict[str, Tool] = {}
        self.messages: list[Message] = []
        self.preamble = ""
        """This is the text that `reset` returned."""
        self._source = source
        self._methods: dict[str, Method] = {}
        self._instance: Any = None
        self._worker = Worker(source.awaits_in_place)

    async def start(self, task: Task) -> None:
        name = self._source.name
        self._instance = await self._required(f"{name}()", self._source.factory)
        if task.setup and not hasattr(self._instance, "reset"):
            raise UserError(
                f"{task.place}: the task has `setup`, but {name} has no `reset`. Add reset(**setup)."
            )
        self.messages += task.messages
        preamble = await self._hook("reset", **copy.deepcopy(task.setup))
        if isinstance(preamble, str) and preamble.strip():  # TRL's way to add to the prompt.
            self.preamble = as_data(preamble)
            self.messages += [Message(USER, self.preamble)] * (self.preamble != task.goal)
        if hasattr(self._instance, "list_tools"):
            tools = await self._required(
                f"{name}.list_tools", lambda: [Tool.model_validate(t) for t in self._instance.list_tools()]
            )
        else:
            self._methods = self._source.methods(self._instance)
            tools = [method.tool for method in self._methods.values()]
        if len(tools) > limits.TOOLS:
            raise UserError(
                f"{name} has {len(tools):,} tools, above the limit of {limits.TOOLS:,}. List fewer."
            )
        for tool in tools:
            if tool.runs_code and not self._source.allows_code:
                raise UserError(
                    f"{name}'s tool `{tool.name}` runs code that the model writes, with your rights. Set "
                    "`allow_code: true` to accept that."
                )
            if tool.name in ENDINGS:
                raise UserError(f"{name} has a tool `{tool.name}`, a name that plans end with. Rename it.")
            known = self._source.studied.get(tool.name, tool)
            self.tools[tool.name] = tool.model_copy(
                update={"result_fields": tool.result_fields or known.result_fields, "routine": known.routine}
            )
        if task.tools is not None:
            for wanted in () if task.is_logged else task.tools:
                if wanted not in self.tools:
                    hint = suggest(wanted, self.tools)
                    raise UserError(
                        f"{task.place}: `tools` lists `{wanted}`, which {name} does not have.{hint}"
                    )
            self.tools = {key: tool for key, tool in self.tools.items() if key in task.tools}
        is_trained_class = not (self._source.is_live or isinstance(self._instance, Functions))
        if is_trained_class and self._changing and not self.resets and not await self.has_own_state():
            self._source.note_outside_effects(self._changing[0])
        for turn in task.history:
            await self._hook("begin_turn")
            steps: list[Step] = []
            for plan in turn.plans:
                await (executor := Executor(self)).run(parse_plan(plan))
                steps += executor.log
            self.messages += [Message(USER, turn.goal), *(turn.messages or messages_of(steps))]
        await self._hook("begin_turn")

    @property
    def resets(self) -> bool:
        return hasattr(self._instance, "reset")

    @property
    def attributes(self) -> dict[str, Any]:
        """Return the instance's attributes, or the globals of a module that hold its state."""
        instance = self._instance
        return state_globals(instance) if isinstance(instance, Functions) else attributes_of(instance)

    @property
    def _changing(self) -> list[str]:
        return [name for name, tool in self.tools.items() if not tool.read_only]

    async def begin_attempt(self) -> None:
        await self._hook("begin_attempt")

    async def run(self, calls: Sequence[Invocation]) -> list[Observation]:
        runs = (self._run_one(*call, spare=index > 0) for index, call in enumerate(calls))
        observations = list(await asyncio.gather(*runs))
        # As in OpenEnv and TRL's examples. Only a bool counts, since `done` may also be a list of things.
        if observations and getattr(self._instance, "done", False) is True:
            observations[-1].done = True
        return observations

    @asynccontextmanager
    async def copy(self) -> AsyncIterator["PlainEnvironment"]:
        """Open a copy that shares this one's thread, on which `__deepcopy__` may have opened a connection."""
        twin = copy.copy(self)
        try:
            if not await self._is_self_contained():
                raise Unavailable(f"`{self._changing[0]}` may change something outside it")
            twin._instance = await self._required("copying", lambda: copy.deepcopy(self._instance))
        except Unavailable as error:
            raise UserError(
                f"{self._source.name} cannot be copied, and this strategy searches on copies ({error}). Give "
                "it a `__deepcopy__` whose copy changes nothing real, or choose another `strategy`."
            ) from None
        try:
            yield twin
        finally:
            await twin._close_instance()

    async def state(self) -> Any:
        if hasattr(self._instance, "snapshot"):
            return comparable(await self._hook("snapshot"))
        return await self.attribute_state()

    async def attribute_state(self) -> dict[str, Any]:
        instance = self._instance
        module = (
            instance._source.module.__name__
            if isinstance(instance, Functions)
            else instance.__class__.__module__
        )
        return await self.inspect(lambda _: state_of(self.attributes, module.partition(".")[0]))

    def restore(self, attributes: dict[str, Any]) -> None:
        instance = self._instance
        (instance._globals if isinstance(instance, Functions) else vars(instance)).update(attributes)

    async def has_own_state(self) -> bool:
        """Return whether the instance holds data that a tool could change."""
        if hasattr(self._instance, "snapshot"):
            return True
        return _holds_data(await self.attribute_state())

    async def _is_self_contained(self) -> bool:
        """Return whether calls on a deep copy can be trusted to change only that copy."""
        instance, source = self._instance, self._source
        if not self._changing or (hasattr(instance, "__deepcopy__") and not isinstance(instance, Functions)):
            return True
        is_fresh = source.is_rebuilt and (self.resets or not source.is_live)
        state = await self.attribute_state()
        return is_fresh and not holds_unreadable(state) and _holds_data(state)

    async def inspect(self, function: Callable[[Any], Any]) -> Any:
        return await self._required("grading", lambda: function(self._instance))

    async def close(self) -> None:
        try:
            await self._close_instance()
        finally:
            self._worker.stop()

    async def _close_instance(self) -> None:
        try:
            await self._hook("close")
        except Unavailable as error:
            log.warning("%s", error)

    async def _run_one(self, name: str, arguments: dict[str, Any], spare: bool) -> Observation:
        tool = self.tools[name]
        try:
            call = self._bound(name, copy.deepcopy(arguments))
        except ValueError as error:
            return Observation(status=Status.INVALID, error=str(error))
        worker = Worker(self._source.awaits_in_place) if spare else self._worker
        seconds = None if self._source.keeps_time else tool.timeout or self._source.timeout
        try:
            async with asyncio.timeout(seconds):
                result = as_data(await worker.call(call))
        except TimeoutError:
            await worker.abandon()
            return Observation.timed_out(tool.repeatable)
        except Exception as error:
            if spare and "thread" in str(error).lower():  # It is tied to its own thread, and is only a read.
                return await self._run_one(name, arguments, spare=False)
            return observation_of_raised(error).as_seen_by(tool)
        finally:
            if spare:
                worker.stop()
        seen = observation_of(result).as_seen_by(tool)
        if not seen.ok or len(as_json(result)) <= MAX_RESULT_CHARS:
            return seen
        if isinstance(result, str):
            return Observation(result=shorten(result, MAX_RESULT_CHARS))
        return Observation(result=shorten_result(result, MAX_RESULT_CHARS))

    def _bound(self, name: str, arguments: dict[str, Any]) -> Callable[[], Any]:
        if self._source.align:
            arguments = aligned(arguments, self.tools[name].parameters | {"type": "object"})
        if name not in self._methods:
            if self._source.align:
                check_arguments(self.tools[name], arguments)
            return lambda: finished(self._instance.call_tool(name, arguments))
        return self._methods[name].bind(self._instance, arguments)

    async def _hook(self, hook: str, /, **arguments: Any) -> Any:
        method = getattr(self._instance, hook, None)
        return method and await self._required(f"{self._source.name}.{hook}", lambda: method(**arguments))

    async def _required(self, what: str, function: Callable[[], Any]) -> Any:
        """Run something that the episode cannot do without."""
        try:
            async with asyncio.timeout(None if self._source.keeps_time else 10 * self._source.timeout):
                return await self._worker.call(function)
        except UserError:
            raise
        except Exception as error:
            if isinstance(error, TimeoutError):
                await self._worker.abandon()
            raise Unavailable(f"{what} raised {describe(error)}") from error


def _holds_data(state: dict[str, Any]) -> bool:
    """Return whether any attribute is more than text, which may be only an address or a key."""
    return any(not isinstance(value, str) for value in state.values())
