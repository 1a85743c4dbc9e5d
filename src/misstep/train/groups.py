"""One RL step's rollouts. A group is a set of episodes that share everything before the turn being trained.

task ──► plans                                     a group for the planner
           └─ one of them ──► reflections          a group for the critic
                                └─► repairs        a group for the planner
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from misstep.config.schema import Config
from misstep.core.episode import CRITIC, PLANNER, Episode, Stop
from misstep.core.keys import digest, keyed_random
from misstep.core.task import Task
from misstep.rewards.credit import Credited, credit_plans, credit_reflections
from misstep.rewards.forks import at_forks
from misstep.rewards.rubric import Rubric
from misstep.rollouts.agent import Job, Run
from misstep.rollouts.strategies import find_strategy


@dataclass
class Rollouts:
    first: list[Episode]
    """First attempts, paused before the critic's turn."""
    by_task: list[list[Episode]]
    """Those of them that were graded."""
    branches: list[Episode]
    """Forks of a few of them, paused after one reflection and its repair."""
    groups: dict[str, list[list[Credited]]] = field(default_factory=lambda: {PLANNER: [], CRITIC: []})


def tasks_for(step: int, tasks: int, config: Config) -> list[int]:
    """The training tasks of one step: the next few of a fresh shuffle for each pass over them all."""
    size = config.train.tasks_per_step
    places = [divmod(index, tasks) for index in range((step - 1) * size, step * size)]
    orders = {
        n: keyed_random(config.seed, "tasks", n).sample(range(tasks), tasks) for n in {n for n, _ in places}
    }
    return [orders[epoch][position] for epoch, position in places]


def roll_out(step: int, tasks: Sequence[Task], config: Config, rubric: Rubric, run: Run) -> Rollouts:
    settings = config.train
    first = run(
        [
            Job(task, f"{config.seed}/{step}/{slot}/{sample}", settings.temperature, max_turns=1)
            for slot, task in enumerate(tasks)
            for sample in range(settings.num_generations)
        ]
    )
    plans = _grouped(first, settings.num_generations)
    reviews = 0 if (step - 1) % settings.critic_steps else settings.critic_groups
    turns = 1 + len(find_strategy(config.strategy).roles)
    unfinished = [[episode for episode in group if episode.stop is Stop.PAUSED] for group in plans]
    branches = run(
        [
            Job(task, f"{parent.id}/{sample}", settings.temperature, parent.turns, max_turns=turns)
            for parent, task in _to_review(unfinished, reviews, digest(config.seed, step))
            for sample in range(settings.critic_generations)
        ]
    )
    rollouts = Rollouts(first, plans, branches)
    rollouts.groups[PLANNER] += [credit_plans(group, 0, rubric) for group in plans if len(group) > 1]
    for group in _grouped(branches, settings.critic_generations):
        if len(reviewed := [episode for episode in group if episode.reflections]) > 1:
            rollouts.groups[CRITIC].append(credit_reflections(reviewed, 0, rubric))
        # Rewriting work that was already right is the critic's mistake, and teaches the planner nothing.
        if len(repaired := [e for e in group if len(e.turns) == turns and _is_repair(e)]) > 1:
            rollouts.groups[PLANNER].append(credit_plans(repaired, 1, rubric))
    rollouts.groups = {role: list(map(at_forks, groups)) for role, groups in rollouts.groups.items()}
    return rollouts


def _is_repair(episode: Episode) -> bool:
    return episode.attempts[1].turn is not None and not episode.attempts[0].success


def _grouped(episodes: list[Episode], size: int) -> list[list[Episode]]:
    groups = (episodes[start : start + size] for start in range(0, len(episodes), size))
    return [[episode for episode in group if episode.attempts and not episode.excluded] for group in groups]


def _to_review(plans: list[list[Episode]], count: int, key: str) -> list[tuple[Episode, Task]]:
    """Failed and solved attempts in turn, or the critic would learn to give whichever verdict is commoner."""
    rng = keyed_random(key, "review")
    failed: list[tuple[Episode, Task]] = []
    solved: list[tuple[Episode, Task]] = []
    for group in rng.sample(plans, len(plans)):
        good = [episode for episode in group if episode.success]
        bad = [episode for episode in group if not episode.success]
        if good:
            solved.append((good[0], good[0].task))
        if bad:
            # A sibling that succeeded stands in for a missing solution, so that the cause can be derived.
            task = bad[0].task
            if good and task.solution is None:
                task = task.model_copy(update={"solution": [step.call for step in good[0].steps if step.ok]})
            failed.append((bad[0], task))
    order = (failed, solved) if count % 2 == 0 or rng.random() < 0.5 else (solved, failed)
    return [entry for pair in zip_longest(*order) for entry in pair if entry][:count]
