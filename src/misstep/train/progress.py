"""Progress on standard error: live bars in a terminal, and in a log a line whenever it would fall silent."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import ClassVar

from rich import progress
from rich.console import Console

QUIET_SECONDS = 10.0


@dataclass(eq=False)
class _Work:
    title: str
    total: int | None
    done: int = 0
    note: str = ""
    start: float = field(default_factory=time.monotonic)
    last_done: float = 0.0

    def __str__(self) -> str:
        count = f" {self.done}/{self.total}" if self.total else ""
        line = f"{self.title}{count}, {_clock(time.monotonic() - self.start)} taken"
        if self.total and self.total / 10 <= self.done < self.total:
            line += f", {_clock((self.last_done - self.start) * (self.total / self.done - 1))} left"
        return f"{line}  {self.note}".strip()


class Progress:
    """Work nests, also across objects of this class, and a log gets a line for only the innermost."""

    _running: ClassVar[list[_Work]] = []
    _last_said = 0.0

    def __init__(self) -> None:
        self._console = _console(os.environ.get("RANK", "0") != "0")

    def say(self, text: str) -> None:
        Progress._last_said = time.monotonic()
        self._console.print(text)

    def stage(self, title: str) -> AbstractContextManager[object]:
        """Show that work of an unknown length is going on."""
        return self.bar(title, None)

    @contextmanager
    def bar(self, title: str, total: int | None) -> Iterator[Callable[..., None]]:
        """Show a bar, and yield a function to call, with an optional note, after each unit of work."""
        if not title or total == 0:
            yield lambda note="": None
        else:
            with (self._live if self._console.is_terminal else self._lines)(_Work(title, total)) as advance:
                yield advance

    @contextmanager
    def _live(self, work: _Work) -> Iterator[Callable[..., None]]:
        counts = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        columns = (
            progress.TextColumn("{task.description:<20}"),
            progress.TimeElapsedColumn(),
            *(counts if work.total else ()),
            progress.TextColumn("{task.fields[note]}"),
        )
        with progress.Progress(
            *columns,
            console=self._console,
            speed_estimate_period=600,
            transient=not work.total,
            refresh_per_second=2,
        ) as bars:
            task = bars.add_task(work.title, total=work.total, note="")
            yield lambda note="": bars.update(task, advance=1, note=note)

    @contextmanager
    def _lines(self, work: _Work) -> Iterator[Callable[..., None]]:
        def advance(note: str = "") -> None:
            work.done, work.note, work.last_done = work.done + 1, note, time.monotonic()
            if work.done == work.total:
                self.say(str(work))

        def report() -> None:
            while not over.wait(QUIET_SECONDS / 10):
                if self._running[-1:] == [work] and time.monotonic() - self._last_said > QUIET_SECONDS:
                    self.say(str(work))

        if not self._running:
            Progress._last_said = time.monotonic()
        over = threading.Event()
        self._running.append(work)
        threading.Thread(target=report, daemon=True).start()
        try:
            yield advance
        finally:
            over.set()
            self._running.remove(work)


@cache
def _console(is_quiet: bool) -> Console:
    """Live bars nest only on one console."""
    return Console(stderr=True, quiet=is_quiet, markup=False, highlight=False, soft_wrap=True)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
