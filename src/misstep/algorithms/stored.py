"""What the warm start takes from stored episodes: the large model's, or those imported from logs."""

from misstep.algorithms.examples import Examples
from misstep.config.schema import LOGS
from misstep.data.log_tasks import conversation_key, first_mistake, what_worked
from misstep.types.episode import Episode, read_episodes
from misstep.types.task import Task

TRIED = 4
"""Of one task's episodes."""
MOST_MISTAKES = 500


def from_episodes(make: Examples) -> tuple[list[Task], list[Episode]]:
    """The training tasks that get a solution, and failed attempts that were put right. Both are replayed."""
    config, tasks = make.runner.config, make.runner.splits.train
    wanted = {key for task in tasks for key in (task.fingerprint, conversation_key(task))}
    stored: dict[str, list[Episode]] = {}
    for file in [*config.warm_start.episodes, *[config.tasks] * (config.env == LOGS)]:
        for episode in read_episodes(file):
            # A log does not know the `setup`, so it can only be matched by its words.
            key = conversation_key(episode.task) if episode.origin else episode.task.fingerprint
            if key in wanted and episode.success and not episode.excluded:
                own = stored.setdefault(key, [])
                own.append(episode)
                own[:] = sorted(own, key=lambda kept: not first_mistake(kept))[:TRIED]
    found: list[Task] = []
    mistakes: list[Episode] = []
    for task in tasks:
        own = [*stored.get(task.fingerprint, []), *stored.get(conversation_key(task), [])]
        solved = task if task.solution else _solved(make, task, own)
        found += [solved] if solved and not task.solution else []
        plans = dict.fromkeys(first_mistake(episode) for episode in own if episode.origin)
        if solved and len(mistakes) < MOST_MISTAKES:
            mistakes += filter(None, (make.mistaken(solved, plan) for plan in plans if plan))
    return found, mistakes


def _solved(make: Examples, task: Task, episodes: list[Episode]) -> Task | None:
    logged = (make.solved_with(task, what_worked(episode)) for episode in episodes if episode.origin)
    own = [episode for episode in episodes if not episode.origin]
    return next(filter(None, logged), None) or (make.solved_by(task, own) if own else None)
