"""What the warm start takes from stored episodes: the large model's, or those imported from logs."""

from misstep.algorithms.examples import Examples
from misstep.config.schema import LOGS
from misstep.data.importing import stored_episodes
from misstep.data.log_tasks import conversation_key, first_mistake, logged_key, what_worked
from misstep.render.grounding import guessed_ids
from misstep.types.episode import Episode, Outcome
from misstep.types.plan import Call, renumber, solution_plan
from misstep.types.task import Task

TRIED = 4
"""This many of one task's episodes are replayed."""
MOST_MISTAKES = 500


def from_episodes(make: Examples) -> tuple[list[Task], list[Episode]]:
    """Return the training tasks that get a solution or look-ups, and failed attempts that were put right.

    Both are replayed and graded first.
    """
    config, tasks = make.runner.config, make.runner.splits.train
    wanted = {key for task in tasks for key in (task.fingerprint, conversation_key(task))}
    stored: dict[str, list[Episode]] = {}
    for source in [*config.warm_start.episodes, *[config.tasks] * (config.env == LOGS)]:
        for episode in stored_episodes(source):
            # A log does not know the `setup`, so it can only be matched by its words.
            key = logged_key(episode) if episode.origin else episode.task.fingerprint
            if key in wanted and not episode.excluded:
                kept = [*stored.get(key, []), episode]
                stored[key] = sorted(kept, key=lambda e: (not e.success, not first_mistake(e)))[:TRIED]
    adopted: list[Task] = []
    mistakes: list[Episode] = []
    for task in tasks:
        episodes = [*stored.get(task.fingerprint, []), *stored.get(conversation_key(task), [])]
        successes = [episode for episode in episodes if episode.success]
        better = (
            _solved(make, task, successes) if task.solution is None else _with_lookups(make, task, episodes)
        )
        adopted += [better] if better else []
        plans = dict.fromkeys(first_mistake(episode) for episode in successes if episode.origin)
        if (solved := better or make.teachable(task)) and len(mistakes) < MOST_MISTAKES:
            mistakes += filter(None, (make.mistaken(solved, plan) for plan in plans if plan))
    return adopted, mistakes


def _solved(make: Examples, task: Task, episodes: list[Episode]) -> Task | None:
    logged = (make.solved_with(_in_words_of(e, task), what_worked(e)) for e in episodes if e.origin)
    played = [episode for episode in episodes if not episode.origin]
    return next(filter(None, logged), None) or (make.solved_by(task, played) if played else None)


def _with_lookups(make: Examples, task: Task, episodes: list[Episode]) -> Task | None:
    """Put an episode's reads before a solution that only writes. One that failed may still have read well."""
    tools, writes = make.runner.environments.studied, solution_plan(task)
    reading = {name for name, tool in tools.items() if tool.read_only}
    is_whole = any(call.tool in reading for call in writes) or make.runner.config.env == LOGS
    if is_whole and task.fingerprint not in make.runner.guessing:
        return None
    for episode in sorted(episodes, key=lambda episode: (not episode.success, len(episode.steps))):
        steps = [s for s in episode.steps if s.ok and s.tool in reading and s.outcome is not Outcome.REPEATED]
        steps = [step for step in steps if not guessed_ids(episode, [step], tools.values())]
        reads = [Call(n, step.tool, kwargs=step.arguments, looks=True) for n, step in enumerate(steps, 1)]
        plan = reads + renumber(writes, len(reads) + 1)
        fits = len(plan) <= make.settings.max_plan_steps
        if fits and (solved := make.solved_with(_in_words_of(episode, task), plan)):
            return solved
    return None


def _in_words_of(episode: Episode, task: Task) -> Task:
    return task.model_copy(update={"reply": episode.reply}) if episode.success else task
