"""One RL step's rollouts. A group is a set of episodes that share everything before the turn being trained.

task ──► plans                                     a group for the planner
           ├─ if all fail: the solution's first half ──► the rest
           └─ one of them ──► reflections          a group for the critic
                                └─► repairs        a group for the planner

First plans are sampled without faults, which the planner could not have foreseen. The plan that is forked is
run again with them, and every fork meets the same ones.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from misstep.agents.spec import RolloutSpec, Run
from misstep.algorithms.advantages import (
    TurnAdvantages,
    is_flat,
    outcome_advantages,
    plan_advantages,
    reflection_advantages,
)
from misstep.algorithms.curriculum import Curriculum
from misstep.algorithms.examples import Examples
from misstep.algorithms.solution_search import SolutionSearch
from misstep.core.keys import digest, keyed_random
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import CRITIC, PLANNER, Episode, Stop
from misstep.types.task import Task


@dataclass
class Rollouts:
    first: list[Episode] = field(default_factory=list)
    """The first attempts are paused before the critic's turn."""
    by_task: list[list[Episode]] = field(default_factory=list)
    """This holds the first attempts that were graded, grouped by task."""
    solutions: list[Task | None] = field(default_factory=list)
    """This holds each of those groups' tasks with a solution, where one is known."""
    continued: list[Episode] = field(default_factory=list)
    """These go on from the first half of a solution, for a task whose first attempts all failed."""
    branches: list[Episode] = field(default_factory=list)
    """Branches are forks of a few first attempts, paused after one reflection and its repair."""
    groups: dict[str, list[list[TurnAdvantages]]] = field(default_factory=lambda: {PLANNER: [], CRITIC: []})


def roll_out(
    step: int,
    pool: Sequence[Task],
    curriculum: Curriculum,
    search: SolutionSearch,
    run: Run,
    agree: Callable[[Callable[[], Any]], Any],
) -> Rollouts:
    """Sample one RL step's groups, and compute their advantages.

    `agree` gives every rank one answer, since tools may answer each differently.
    """
    examples, runner = search.examples, search.examples.runner
    settings, rollouts = runner.config.train, _first_attempts(step, pool, curriculum, runner, run)
    solutions = search.solutions(rollouts.by_task, f"{runner.config.seed}/{step}")
    rollouts.solutions, rollouts.by_task = agree(
        lambda: (
            solutions,
            [search.labelled(*pair) for pair in zip(rollouts.by_task, solutions, strict=True)],
        )
    )
    labelled = {episode.id: episode for group in rollouts.by_task for episode in group}
    rollouts.first = [labelled.get(episode.id, episode) for episode in rollouts.first]
    trains_planner = PLANNER in runner.local
    if trains_planner:
        if settings.resamples and settings.credit != "none":
            specs = agree(lambda: _from_halfway(rollouts, examples))
            rollouts.continued = run(specs) if specs else []
        groups = rollouts.by_task + _grouped(rollouts.continued, settings.num_generations)
        rollouts.groups[PLANNER] += [_advantages(runner, group, 0) for group in groups if len(group) > 1]
    is_due = not (trains_planner and (step - 1) % settings.critic_steps)
    if not (is_due and settings.critic_groups and settings.credit != "none"):
        return rollouts
    turns = 1 + len(runner.roles)
    parents = agree(lambda: _to_review(rollouts, examples, digest(runner.config.seed, step)))
    rollouts.branches = run(
        [
            RolloutSpec.after(
                parent, key=f"{parent.id}/{sample}", temperature=settings.temperature, max_turns=turns
            )
            for parent in parents
            for sample in range(settings.critic_generations)
        ]
    )
    for group in _grouped(rollouts.branches, settings.critic_generations):
        if (
            CRITIC in runner.local
            and len(reviewed := [episode for episode in group if episode.reflections]) > 1
        ):
            rollouts.groups[CRITIC].append(reflection_advantages(reviewed, 0, runner.rubric))
        # Rewriting work that was already right is the critic's mistake, and teaches the planner nothing.
        by_prompt: dict[str, list[Episode]] = defaultdict(list)
        for episode in filter(_is_repair, group if trains_planner else ()):
            by_prompt[digest(episode.turns[episode.attempts[1].turn or 0].prompt)].append(episode)
        rollouts.groups[PLANNER] += [
            _advantages(runner, own, 1) for own in by_prompt.values() if len(own) > 1
        ]
    return rollouts


def _first_attempts(
    step: int, pool: Sequence[Task], curriculum: Curriculum, runner: RolloutRunner, run: Run
) -> Rollouts:
    """Sample a group of first attempts at each task.

    A flat group that failed gets more samples. One that succeeded gives its share to another task.
    """
    seed, settings, rollouts = runner.config.seed, runner.config.train, Rollouts()
    size, groups = settings.num_generations, rollouts.by_task
    tasks = curriculum.take(pool, settings.tasks_per_step, seed)
    slots = list(range(len(tasks)))
    for number in range(1 + (settings.resamples if PLANNER in runner.local else 0)):
        if number:
            flat = [
                slot
                for slot in slots
                if len(groups[slot]) > 1 and is_flat(_advantages(runner, groups[slot], 0))
            ]
            slots = [slot for slot in flat if not groups[slot][0].success]
            tasks += curriculum.take(pool, len(flat) - len(slots), seed)
            slots += range(len(groups), len(tasks))
        episodes = run(
            [
                RolloutSpec(
                    tasks[slot],
                    f"{seed}/{step}/{slot}/{number * size + sample}",
                    settings.temperature,
                    max_turns=1,
                )
                for slot in slots
                for sample in range(size)
            ]
        )
        rollouts.first += episodes
        groups += [[] for _ in range(len(groups), len(tasks))]
        for slot, group in zip(slots, _grouped(episodes, size), strict=True):
            groups[slot] += group
    for group in groups:
        curriculum.note(group)
    return rollouts


def _from_halfway(rollouts: Rollouts, examples: Examples) -> list[RolloutSpec]:
    """Start a new group halfway along the solution of each task that no attempt solved, as BREAD does."""
    settings, specs = examples.runner.config.train, []
    for group, solved in zip(rollouts.by_task, rollouts.solutions, strict=True):
        if not solved or any(episode.success for episode in group):
            continue
        shown = examples.demonstration(solved)
        if shown and (half := shown.first_turns[: (len(shown.first_turns) - 1) // 2]):
            specs += [
                RolloutSpec(solved, f"{group[0].id}/half/{sample}", settings.temperature, half, max_turns=1)
                for sample in range(settings.num_generations)
            ]
    return specs


def _advantages(runner: RolloutRunner, group: Sequence[Episode], index: int) -> list[TurnAdvantages]:
    rule = outcome_advantages if runner.config.train.credit == "outcome" else plan_advantages
    return rule(group, index, runner.rubric)


def _is_repair(episode: Episode) -> bool:
    return (
        len(episode.attempts) > 1 and episode.attempts[1].turn is not None and not episode.attempts[0].success
    )


def _grouped(episodes: list[Episode], size: int) -> list[list[Episode]]:
    groups = (episodes[start : start + size] for start in range(0, len(episodes), size))
    return [[episode for episode in group if episode.attempts and not episode.excluded] for group in groups]


def _to_review(rollouts: Rollouts, examples: Examples, key: str) -> list[Episode]:
    """Choose the attempts for the critic to review, failed and solved ones in turn.

    Otherwise the critic would learn to give whichever verdict is commoner.
    """
    rng, count = keyed_random(key, "review"), examples.runner.config.train.critic_groups
    specs, tasks = [], list(zip(rollouts.by_task, rollouts.solutions, strict=True))
    for group, known in rng.sample(tasks, len(tasks)):
        if not known and group and examples.has_only_verdict(group[0].task):
            continue  # Nothing says what a true review of it would be.
        by_outcome = {episode.success: episode for episode in reversed(group)}
        if known and (planted := examples.planted(known, group[0].id)):
            by_outcome[False] = planted
        for episode in by_outcome.values():
            specs.append(RolloutSpec.after(episode, task=known or episode.task, faults=key, max_turns=1))
    waiting = [
        episode
        for episode in examples.runner.run(specs, {})
        if episode.stop is Stop.PAUSED and not episode.excluded
    ]
    failed, solved = ([e for e in waiting if e.success is outcome] for outcome in (False, True))
    order = (failed, solved) if count % 2 == 0 or rng.random() < 0.5 else (solved, failed)
    return [episode for pair in zip_longest(*order) for episode in pair if episode][:count]
