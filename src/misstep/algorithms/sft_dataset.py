"""What the warm start teaches each role, and in which order."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice

from misstep.agents.spec import RolloutSpec, Run
from misstep.algorithms.examples import Examples, Unit
from misstep.algorithms.solution_search import Found, SolutionSearch
from misstep.algorithms.targets import Example
from misstep.algorithms.teacher import Teacher
from misstep.core.keys import digest, keyed_random
from misstep.types.episode import CRITIC, PLANNER, Episode, is_native
from misstep.types.task import Task

PAIRS_PER_SOLUTION = 2
"""With more pairs than this, the critic learns the solutions by heart instead of reading the log."""
REAL_SHARE = 0.75
"""The critic's other pairs are broken solutions, which cover the causes that logs may lack."""
ATTEMPT_TEMPERATURE = 0.8
HINTED_PLANS = 48
SPLITS = 160
TYPICAL = 24


class SftDataset:
    def __init__(self, examples: Examples, mistakes: Sequence[Episode] = ()):
        """Take `mistakes`, real failed attempts, in place of some of those made on purpose."""
        self.examples, self.solved, self.tasks = examples, examples.solved, examples.runner.splits.train
        self.mistakes = keyed_random(examples.seed, "mistakes").sample(mistakes, len(mistakes))
        self.mistakes.sort(key=lambda failed: failed.has_erred(failed.attempts[0]))  # Rules find those.
        self.unsolved = [
            task for task in self.tasks if task.solution is None and not examples.teachable(task)
        ]
        self._lacks_milestones = bool(self.unsolved) and examples.has_only_verdict(self.unsolved[0])

    def for_planner(self, epochs: int, repair_count: int) -> list[Unit]:
        examples = self.examples
        plans: list[Unit] = []
        for task in self.solved:
            # A conversation's turns share most of their prompt, which one batch computes once.
            if task.history and plans:
                plans[-1] += examples.plan(task)
            else:
                plans.append(examples.plan(task))
        tasks = enumerate(self._in_turn(self.solved, 4 * repair_count, "repairs"))
        fixes = (examples.repair(task, examples.broken(task, f"repair {index}")) for index, task in tasks)
        erring = self.mistakes[::-1][: (repair_count + 1) // 2]
        real = (examples.repair(failed.task, failed) for failed in erring)
        once = list(islice(filter(None, chain(real, fixes)), repair_count))
        # RL gives hints for tasks with no solution. A milestone is a hint too, and so is a lesson.
        # Without milestones a hint names a tool, which says nothing where there is only one.
        is_hinted = self.unsolved and not (
            self._lacks_milestones and len(examples.runner.environments.studied) == 1
        )
        if is_hinted or examples.settings.milestones or examples.runner.memory is not None:
            tasks = enumerate(self._in_turn(self.solved, HINTED_PLANS, "hints"))
            once += [examples.hinted_plan(task, f"hint {index}") for index, task in tasks]
        if is_hinted and self._lacks_milestones:
            tasks = enumerate(self._in_turn(self.solved, HINTED_PLANS, "tool hints"))
            once += [examples.hinted_plan(task, f"tool {index}", by_tool=True) for index, task in tasks]
        if (
            examples.settings.milestones and CRITIC not in examples.runner.roles
        ):  # It must split goals itself.
            once += [examples.checklist(task) for task in self._in_turn(self.tasks, SPLITS, "splits")]
        passes = (self._shuffled(plans + once[epoch::epochs], f"planner {epoch}") for epoch in range(epochs))
        return list(chain.from_iterable(passes))

    def for_critic(
        self, count: int, checklists: int, run: Run, found: dict[str, Found], teacher: Teacher | None = None
    ) -> list[Unit]:
        """Return pairs of a good and a bad log of one task, and checklists.

        `run` plays the warm-started planner, and the successes that it leads to are added to `found`.
        """
        examples, pairs = self.examples, count // 2
        given = min(pairs, PAIRS_PER_SOLUTION * len(self.solved)) if self.unsolved else pairs
        real = self.mistakes[: math.ceil(REAL_SHARE * given)]
        units = [examples.pair(failed.task, failed, f"mistake {i}") for i, failed in enumerate(real)]
        made_up = self._in_turn(self.solved, given - len(real), "pairs")
        units += [self._pair(task, f"pair {i}") for i, task in enumerate(made_up)]
        # With no milestones, a task's checklist can only be read off a success.
        has_lists = examples.settings.checklist_first or examples.settings.milestones
        to_list = min(checklists // 2, len(self.unsolved)) * (self._lacks_milestones and has_lists)
        tasks = list(self._in_turn(self.unsolved, max(pairs - given, to_list), "attempts"))
        episodes = run(
            [
                RolloutSpec(
                    task, f"{examples.seed}/warm_start/{index}/{sample}", ATTEMPT_TEMPERATURE, max_turns=1
                )
                for index, task in enumerate(tasks)
                for sample in range(2)
            ]
        )
        groups = [episodes[start : start + 2] for start in range(0, len(episodes), 2)]
        search = SolutionSearch(examples, run if self._lacks_milestones else None, found, teacher)
        solutions = search.solutions(groups, f"{examples.seed}/warm_start")
        own = (self._own(*entry, f"own {i}") for i, entry in enumerate(zip(groups, solutions, strict=True)))
        units += islice(filter(None, own), pairs - given)
        known = [*self.solved, *filter(None, solutions)] if self._lacks_milestones else self.tasks
        listed = self._in_turn(known, min(checklists, 2 * len(known)), "checklists")
        return self._shuffled(units + [examples.checklist(task) for task in listed], "critic")

    def typical(self) -> dict[str, list[Unit]]:
        """Return, for each role, a few texts like those that it will be trained on."""
        tasks = self._shuffled_tasks(self.solved, "typical")[:TYPICAL]
        units = {PLANNER: [self.examples.plan(task) for task in tasks]}
        if CRITIC in self.examples.runner.roles:
            pairs = [self._pair(task, f"typical {i}") for i, task in enumerate(tasks[: TYPICAL // 3])]
            units[CRITIC] = pairs + [self.examples.checklist(task) for task in tasks]
        return units

    def _own(self, attempts: list[Episode], solved: Task | None, key: str) -> Unit:
        examples = self.examples
        failed = examples.first_failure(solved or attempts[0].task, attempts)
        return (
            examples.pair(solved, failed or examples.broken(solved, key), key)
            if solved
            else examples.reviews(failed)
        )

    def _pair(self, task: Task, key: str) -> Unit:
        return self.examples.pair(task, self.examples.broken(task, key), key)

    def _shuffled(self, units: list[Unit], key: str) -> list[Unit]:
        return [unit for unit in keyed_random(self.examples.seed, key).sample(units, len(units)) if unit]

    def _shuffled_tasks(self, tasks: Sequence[Task], key: str) -> list[Task]:
        return keyed_random(self.examples.seed, key).sample(tasks, len(tasks))

    def _in_turn(self, tasks: Sequence[Task], count: int, key: str) -> Iterator[Task]:
        return islice(cycle(self._shuffled_tasks(tasks, key)), count)


def in_batches(units: Sequence[Unit], size: int) -> list[list[Example]]:
    """Deal the units into batches of about `size` examples or, in the native format, whole conversations.

    Conversations with the same system prompt and tools are kept together, since a batch computes those once.
    """
    batches: list[list[Example]] = []
    waiting: dict[str, list[tuple[int, Unit]]] = defaultdict(list)
    for place, unit in enumerate(units):
        if not is_native(unit[0].prompt):
            if not batches or len(batches[-1]) >= size:
                batches.append([])
            batches[-1] += unit
            continue
        (alike := waiting[digest(unit[0].prompt[0])]).append((place, unit))
        if len(alike) == size:
            batches.append([example for _, conversation in alike for example in conversation])
            alike.clear()
    rest = [unit for _, unit in sorted(chain(*waiting.values()), key=lambda entry: entry[0])]
    return batches + [[*chain(*rest[start : start + size])] for start in range(0, len(rest), size)]
