"""How many steps a stage lasts."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from statistics import fmean

from misstep.train.progress import Progress
from misstep.train.ranks import Ranks

MOST_STEPS = 100_000


class Schedule:
    """A schedule has a fixed number of steps, which is what lets a run resume exactly."""

    def __init__(self, steps: int) -> None:
        self.steps = self.at_most = steps

    def after(self, done: int) -> None:
        """Note that `done` steps have ended."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the enclosed work, which is not training, from counting against the schedule."""
        yield

    def bar(self, progress: Progress, title: str, done: int) -> AbstractContextManager[Callable[..., None]]:
        return progress.bar(title, self.steps - done)


class Deadline(Schedule):
    """A deadline allows as many steps as fit in a time, going by the pace of the last few.

    It is for a run with a budget, and for controls that get as long as the run did.
    """

    def __init__(self, seconds: float, ranks: Ranks, at_most: int = MOST_STEPS) -> None:
        super().__init__(at_most)
        self._ranks, self._last = ranks, time.perf_counter()
        self._end = self._last + seconds
        self._recent: deque[float] = deque(maxlen=5)

    def after(self, done: int) -> None:
        now = time.perf_counter()
        self._recent.append(now - self._last)
        self._last = now
        left = max(0, round((self._end - now) / fmean(self._recent)))
        self.steps = self._ranks.on_main(lambda: min(done + left, self.at_most))

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        lost = time.perf_counter() - start
        self._last, self._end = self._last + lost, self._end + lost

    @contextmanager
    def bar(self, progress: Progress, title: str, done: int) -> Iterator[Callable[..., None]]:
        """Show a bar that counts hundredths of the time, since the number of steps is not known."""
        start, shown = time.perf_counter(), 0
        with progress.bar(f"{title}, % of its time", 100) as advance:

            def catch_up(note: str = "") -> None:
                nonlocal shown
                while shown < 100 and time.perf_counter() >= start + (self._end - start) * (shown + 1) / 100:
                    shown += 1
                    advance(note)

            yield catch_up
