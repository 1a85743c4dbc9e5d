"""Sides that take their steps in turn, so that a busy machine slows all alike.

Each has a process of its own, so that its peak memory is its own.
"""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

SPAWN = multiprocessing.get_context("spawn")


class Gate:
    """A side's end: `ready` once it is set up, and `done` after each step."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def ready(self, **found: Any) -> None:
        self._pipe.send(found)
        try:
            self._pipe.recv()
        except EOFError:
            sys.exit()
        self._start = now()

    def done(self, **found: Any) -> None:
        self.ready(
            step=now() - self._start,
            peak_gib=_peak_bytes() / 2**30,
            held_gib=psutil.Process().memory_info().rss / 2**30,
            **found,
        )


class Side:
    def __init__(self, run: Callable[..., None], *arguments: Any) -> None:
        self._pipe, theirs = SPAWN.Pipe()
        self._process = SPAWN.Process(target=_quietly, args=(run, Gate(theirs), *arguments))
        self._process.start()
        theirs.close()
        self.set_up = self._pipe.recv()
        self.steps: list[dict[str, Any]] = []

    def step(self) -> dict[str, Any]:
        self._pipe.send("go")
        try:
            self.steps.append(self._pipe.recv())
        except EOFError:
            sys.exit("A side's process died, perhaps for want of memory. See --stock and --set.")
        return self.steps[-1]

    def close(self) -> None:
        self._pipe.close()
        self._process.join()


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a new process."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(_quietly, function, *arguments).result()


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    transformers.logging.disable_progress_bar()
    with redirect_stdout(sys.stderr):
        return function(*arguments)


def _peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists():  # Unlike getrusage, this does not start from the parent's peak.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
