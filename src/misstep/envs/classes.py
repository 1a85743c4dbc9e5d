"""A plain class as an environment: `reset` makes fresh state, and public methods are tools."""

import asyncio
import copy
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from misstep.core import limits
from misstep.core.errors import UserError, describe, suggest
from misstep.core.values import as_data, as_json, public_attributes, shorten
from misstep.envs.alignment import aligned, check_arguments
from misstep.envs.executor import Executor
from misstep.envs.methods import MethodFinder
from misstep.envs.schema import Method, finished
from misstep.envs.worker import Worker
from misstep.render.shortening import shorten_result
from misstep.types.episode import Observation, Step, messages_of
from misstep.types.messages import USER, Message, Status
from misstep.types.plan import parse_plan
from misstep.types.protocols import Invocation, Unavailable
from misstep.types.task import Task
from misstep.types.tools import ENDINGS, Tool

MAX_RESULT_CHARS = 100_000
MAX_ERROR_CHARS = 2_000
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


class PlainEnvironment:
    """The instance is made, called and closed on one thread, as SQLite connections and the like require."""

    def __init__(self, source: Environments) -> None:
        self.tools: dict[str, Tool] = {}
        self.messages: list[Message] = []
        self._source = source
        self._methods: dict[str, Method] = {}
        self._instance: Any = None
        self._worker = Worker()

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
            self.messages.append(Message(USER, as_data(preamble)))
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
            for wanted in task.tools:
                if wanted not in self.tools:
                    hint = suggest(wanted, self.tools)
                    raise UserError(
                        f"{task.place}: `tools` lists `{wanted}`, which {name} does not have.{hint}"
                    )
            self.tools = {key: tool for key, tool in self.tools.items() if key in task.tools}
        for turn in task.history:
            await self._hook("begin_turn")
            steps: list[Step] = []
            for plan in turn.plans:
                await (executor := Executor(self)).run(parse_plan(plan))
                steps += executor.log
            self.messages += [Message(USER, turn.goal), *(turn.messages or messages_of(steps))]
        await self._hook("begin_turn")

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
            return as_data(await self._hook("snapshot"))
        return await self.inspect(lambda instance: as_data(public_attributes(instance)))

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
        worker = Worker() if spare else self._worker
        seconds = None if self._source.keeps_time else tool.timeout or self._source.timeout
        try:
            async with asyncio.timeout(seconds):
                result = as_data(await worker.call(call))
        except TimeoutError:
            worker.abandon()
            return Observation.timed_out(tool.repeatable)
        except ConnectionError as error:
            return Observation(status=Status.DOWN, error=_message(error))
        except Exception as error:
            if spare and "thread" in str(error).lower():  # It is tied to its own thread, and is only a read.
                return await self._run_one(name, arguments, spare=False)
            return Observation(status=Status.ERROR, error=_message(error))
        finally:
            if spare:
                worker.stop()
        if len(as_json(result)) <= MAX_RESULT_CHARS:
            return Observation(result=result)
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
        except Exception as error:
            if isinstance(error, TimeoutError):
                self._worker.abandon()
            raise Unavailable(f"{what} raised {describe(error)}") from error


def _message(error: Exception) -> str:
    # A KeyError's text is only the key, which tells the agent nothing.
    text = describe(error) if isinstance(error, KeyError) or not str(error) else str(error)
    return as_data(shorten(text, MAX_ERROR_CHARS))
