"""Progress on standard error: live bars in a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console

LOG_EVERY_SECONDS = 30


class Progress:
    def __init__(self, silent: bool = False) -> None:
        self._console = Console(stderr=True, quiet=silent, markup=False, highlight=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(text)

    @contextmanager
    def bar(self, title: str, total: int) -> Iterator[Callable[..., None]]:
        """Show a bar, and yield a function to call, with an optional note, after each unit of work."""
        if not title or not total:
            yield lambda note="": None
        elif self._console.is_terminal:
            columns = (
                progress.TextColumn("{task.description:<20}"),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                progress.TextColumn("{task.fields[note]}"),
            )
            with progress.Progress(*columns, console=self._console, speed_estimate_period=600) as bars:
                task = bars.add_task(title, total=total, note="")
                yield lambda note="": bars.update(task, advance=1, note=note)
        else:
            yield self._lines(title, total)

    def _lines(self, title: str, total: int) -> Callable[..., None]:
        start = printed = finished = time.monotonic()
        done = 0

        def advance(note: str = "") -> None:
            nonlocal done, printed, finished
            done, before, finished = done + 1, finished, time.monotonic()
            if done == total:
                self.say(f"{title} {done}/{total}, {_clock(finished - start)} taken  {note}".strip())
            elif (
                finished - printed >= LOG_EVERY_SECONDS and done - 1 >= total / 10 and finished - before > 0.2
            ):
                # Episodes finish in bursts. This is the first of one, so the rate is that of those before it.
                printed, left = finished, (before - start) / (done - 1) * (total - done)
                self.say(f"{title} {done}/{total}, {_clock(left)} left  {note}".strip())

        return advance


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
