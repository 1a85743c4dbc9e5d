"""A thread to run users' blocking code on."""

import asyncio
import contextvars
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class Worker:
    """Unlike a thread pool's, its thread is a daemon, so a tool that hangs cannot keep the process alive."""

    def __init__(self) -> None:
        self._jobs = _started()

    async def call(self, function: Callable[[], Any]) -> Any:
        """What `function` returns, awaited if it is async."""
        future: Future[Any] = Future()
        context = contextvars.copy_context()
        self._jobs.put((future, lambda: context.run(function)))
        result = await asyncio.wrap_future(future)
        return await result if inspect.isawaitable(result) else result

    def stop(self) -> None:
        self._jobs.put(None)

    def abandon(self) -> None:
        """Leave a thread that may never come back, and go on with a new one."""
        self.stop()
        self._jobs = _started()


def _started() -> Jobs:
    jobs: Jobs = queue.SimpleQueue()
    threading.Thread(target=_work, args=[jobs], daemon=True).start()
    return jobs


def _work(jobs: Jobs) -> None:
    while job := jobs.get():
        future, function = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except (SystemExit, StopIteration) as error:  # Neither may cross into the event loop.
                future.set_exception(RuntimeError(f"{type(error).__name__} {error}"))
            except BaseException as error:
                future.set_exception(error)
