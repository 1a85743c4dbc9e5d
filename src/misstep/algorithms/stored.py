"""What the warm start takes from stored episodes: the large model's, or those imported from logs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from misstep.algorithms.examples import Examples
from misstep.algorithms.lookups import borrowed_reads, logged_reads
from misstep.config.schema import LOGS
from misstep.data.logs.episodes import may_be_solved
from misstep.data.logs.importing import stored_episodes
from misstep.data.logs.tasks import conversation_key, first_mistake, logged_key, what_worked
from misstep.types.episode import Episode
from misstep.types.plan import Plan, renumber, solution_plan
from misstep.types.task import Task
from misstep.types.tools import ENDINGS

TRIED = 4
"""This many of one task's episodes are replayed."""
MOST_MISTAKES = 500


def from_episodes(examples: Examples) -> tuple[list[Task], list[Episode]]:
    """Return the training tasks that get a solution or look-ups, and failed attempts that were put right.

    Both are replayed and graded first.
    """
    config, tasks = examples.runner.config, examples.runner.splits.train
    wanted = {key for task in tasks for key in (task.fingerprint, conversation_key(task))}
    stored: dict[str, list[Episode]] = {}
    for source in [*config.warm_start.episodes, *[config.tasks] * (config.env == LOGS)]:
        for episode in stored_episodes(source):
            # A log does not know the `setup`, so it can only be matched by its words.
            key = logged_key(episode) if episode.origin else episode.task.fingerprint
            if key in wanted and not episode.excluded:
                kept = [*stored.get(key, []), episode]
                stored[key] = sorted(kept, key=lambda e: (not may_be_solved(e), not first_mistake(e)))[:TRIED]
    adopted: list[Task] = []
    mistakes: list[Episode] = []
    for task in tasks:
        episodes = [*stored.get(task.fingerprint, []), *stored.get(conversation_key(task), [])]
        successes = [episode for episode in episodes if may_be_solved(episode)]
        better = (
            _solved(examples, task, successes)
            if task.solution is None
            else _with_lookups(examples, task, episodes)
        )
        adopted += [better] if better else []
        plans = dict.fromkeys(first_mistake(episode) for episode in successes if episode.origin)
        if (solved := better or examples.teachable(task)) and len(mistakes) < MOST_MISTAKES:
            mistakes += filter(None, (examples.mistaken(solved, plan) for plan in plans if plan))
    return adopted + _by_analogy(examples, adopted), mistakes


def _solved(examples: Examples, task: Task, episodes: list[Episode]) -> Task | None:
    logged = (examples.solved_with(_in_words_of(e, task), what_worked(e)) for e in episodes if e.origin)
    played = [episode for episode in episodes if not episode.origin]
    return next(filter(None, logged), None) or (examples.solved_by(task, played) if played else None)


def _with_lookups(examples: Examples, task: Task, episodes: list[Episode]) -> Task | None:
    """Put an episode's reads before a solution that only writes. One that failed may still have read well."""
    tools = examples.runner.environments.studied
    has_reads = any(call.tool in tools and tools[call.tool].read_only for call in solution_plan(task))
    if (has_reads or examples.runner.config.env == LOGS) and task.fingerprint not in examples.runner.guessing:
        return None
    ranked = sorted(episodes, key=lambda episode: (not may_be_solved(episode), len(episode.steps)))
    for episode in ranked:
        reads = logged_reads(episode, tools)
        # Its reply may tell of a call that is left out, such as an empty search for a guessed address.
        calls = sum(step.tool not in ENDINGS for step in episode.steps)
        is_whole = calls == len(reads) + len(task.solution or ())
        if solved := _after(examples, reads, _in_words_of(episode, task) if is_whole else task):
            return solved
    return None


def _by_analogy(examples: Examples, adopted: Sequence[Task]) -> list[Task]:
    """Lend the adopted solutions' look-ups to the tasks that still guess an id."""
    tools = examples.runner.environments.studied
    reading = {name for name, tool in tools.items() if tool.read_only}
    by_writes: dict[frozenset[str], list[tuple[Task, Plan]]] = defaultdict(list)
    for task in adopted:
        plan = solution_plan(task)
        if reads := [*takewhile(lambda call: call.tool in reading, plan)]:
            by_writes[frozenset(call.tool for call in plan) - reading].append((task, reads))
    left = examples.runner.guessing.keys() - {task.fingerprint for task in adopted}
    solved = []
    for task in (task for task in examples.runner.splits.train if task.fingerprint in left):
        known = by_writes[frozenset(call.tool for call in solution_plan(task)) - reading]
        solved.append(
            next(filter(None, (_after(examples, reads, task) for reads in borrowed_reads(task, known))), None)
        )
    return [*filter(None, solved)]


def _after(examples: Examples, reads: Plan, task: Task) -> Task | None:
    plan = reads + renumber(solution_plan(task), len(reads) + 1)
    return examples.solved_with(task, plan) if len(plan) <= examples.settings.max_plan_steps else None


def _in_words_of(episode: Episode, task: Task) -> Task:
    return task.model_copy(update={"reply": episode.reply}) if may_be_solved(episode) else task
