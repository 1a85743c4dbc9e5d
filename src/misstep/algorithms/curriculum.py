"""Which tasks an RL step gets. Those that are always or never solved teach little, so they come up less."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from pydantic import BaseModel

from misstep.core.keys import keyed_random
from misstep.types.episode import Episode
from misstep.types.task import Task

LEAST_CHANCE = 0.15
"""No task is dropped for good, since the planner changes."""
FADE = 0.5
"""A task's earlier results are weighted by this when it is tried again."""
KIND_FADE = 0.9
"""The same, for the results of all tasks with the same tags."""


class Curriculum(BaseModel):
    """A curriculum takes tasks from a fresh shuffle for each pass, skipping some. Checkpoints keep it."""

    position: int = 0
    tallies: dict[str, tuple[float, float]] = {}
    """Each task's fingerprint, and each set of tags, maps to its faded counts of successes and attempts."""

    def take(self, pool: Sequence[Task], count: int, seed: int) -> list[Task]:
        taken: list[Task] = []
        while len(taken) < count:
            epoch, place = divmod(self.position, len(pool))
            task = pool[_order(seed, epoch, len(pool))[place]]
            if keyed_random(seed, "take", self.position).random() < self._chance(task):
                taken.append(task)
            self.position += 1
        return taken

    def defer(self, tasks: Iterable[Task]) -> None:
        """Count the tasks as solved by a first group, so that the others come up sooner."""
        self.tallies |= {task.fingerprint: (3.0, 3.0) for task in tasks}

    def note(self, group: Sequence[Episode]) -> None:
        if group:
            self._count(group[0].task.fingerprint, group, FADE)
            if group[0].task.tags:
                self._count(_kind(group[0].task), group, KIND_FADE)

    def _count(self, key: str, group: Sequence[Episode], fade: float) -> None:
        solved, tried = self.tallies.get(key, (0.0, 0.0))
        self.tallies[key] = fade * solved + sum(bool(e.success) for e in group), fade * tried + len(group)

    def _chance(self, task: Task) -> float:
        """A new task counts as solved as often as its kind. It is never skipped for being of a hard kind."""
        if task.fingerprint in self.tallies:
            solved, tried = self.tallies[task.fingerprint]
            rate = (solved + 0.25) / (tried + 0.5)
        else:
            solved, tried = self.tallies.get(_kind(task), (0.0, 0.0))
            rate = max(0.5, (solved + 1) / (tried + 2))
        return max(LEAST_CHANCE, 4 * rate * (1 - rate))


def _kind(task: Task) -> str:
    return f"tags: {sorted(task.tags)}"


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, tasks: int) -> list[int]:
    return keyed_random(seed, "tasks", epoch).sample(range(tasks), tasks)
