"""A thread to run users' blocking code on."""

import asyncio
import contextvars
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Calls = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class Worker:
    """A worker's thread is a daemon, unlike a pool's, so a tool that hangs cannot keep the process alive."""

    def __init__(self) -> None:
        self._calls = _started()

    async def call(self, function: Callable[[], Any]) -> Any:
        """Run `function` on the thread and return its result, awaited if it is async."""
        future: Future[Any] = Future()
        context = contextvars.copy_context()
        self._calls.put((future, lambda: context.run(function)))
        result = await asyncio.wrap_future(future)
        return await result if inspect.isawaitable(result) else result

    def stop(self) -> None:
        self._calls.put(None)

    def abandon(self) -> None:
        """Leave a thread that may never come back, and go on with a new one."""
        self.stop()
        self._calls = _started()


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
