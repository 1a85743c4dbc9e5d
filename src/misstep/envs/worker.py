"""The threads that users' code runs on: one for each environment, and an event loop that all share."""

import asyncio
import contextvars
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

Calls = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
BLOCKED_SECONDS = 1.0
"""After a timeout, a loop that takes longer than this to answer is taken to be blocked."""


class Worker:
    """A worker's thread is a daemon, unlike a pool's, so a tool that hangs cannot keep the process alive."""

    def __init__(self, awaits_in_place: bool = False) -> None:
        """With `awaits_in_place`, async code runs on the caller's loop, to which its clients may be tied."""
        self._calls, self._awaits_in_place = _started(), awaits_in_place
        self._loop: _ToolLoop | None = None

    async def call(self, function: Callable[[], Any]) -> Any:
        """Run `function` on the thread and return its result, awaited if it is async."""
        future: Future[Any] = Future()
        context = contextvars.copy_context()
        self._calls.put((future, lambda: context.run(function)))
        result = await asyncio.wrap_future(future)
        if not inspect.isawaitable(result):
            return result
        if self._awaits_in_place:
            return await _contained(result)
        self._loop = _free_loop()
        return await self._loop.finish(result)

    def stop(self) -> None:
        self._calls.put(None)

    async def abandon(self) -> None:
        """Leave a thread or a loop that may never come back, and go on with a new one."""
        self.stop()
        self._calls = _started()
        if self._loop:
            self._loop.is_free.clear()
            self._loop.loop.call_soon_threadsafe(self._loop.is_free.set)
            await asyncio.to_thread(self._loop.is_free.wait, BLOCKED_SECONDS)


class _ToolLoop:
    """This loop lasts as long as the process, since an async client keeps connections on its first loop."""

    def __init__(self) -> None:
        self.loop, self.is_free = asyncio.new_event_loop(), threading.Event()
        self.is_free.set()
        threading.Thread(target=self._run, daemon=True).start()

    async def finish(self, work: Awaitable[Any]) -> Any:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_contained(work), self.loop))

    def _run(self) -> None:
        while True:
            with suppress(SystemExit):  # From a task that a tool started. Whoever awaits it is told too.
                self.loop.run_forever()


_loops: list[_ToolLoop] = []
_choosing = threading.Lock()


async def on_shared_loop(work: Awaitable[Any]) -> Any:
    """Await a user's coroutine where their tools run, since they may share a client."""
    return await _free_loop().finish(work)


def _free_loop() -> _ToolLoop:
    with _choosing:
        if not any(loop.is_free.is_set() for loop in _loops):
            _loops.append(_ToolLoop())
        return next((loop for loop in _loops if loop.is_free.is_set()), _loops[-1])


async def _contained(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except SystemExit as error:
        raise RuntimeError(f"SystemExit {error}") from None


def _started() -> Calls:
    calls: Calls = queue.SimpleQueue()
    threading.Thread(target=_work, args=[calls], daemon=True).start()
    return calls


def _work(calls: Calls) -> None:
    while call := calls.get():
        future, function = call
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except (SystemExit, StopIteration) as error:  # Neither may cross into the event loop.
                future.set_exception(RuntimeError(f"{type(error).__name__} {error}"))
            except BaseException as error:
                future.set_exception(error)
