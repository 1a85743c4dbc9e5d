"""What the warm start takes from stored episodes: the large model's, or those imported from logs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, starmap, takewhile, zip_longest

from misstep.algorithms.examples import Examples
from misstep.algorithms.lookups import after_reads, borrowed_plans, in_words_of, with_lookups
from misstep.algorithms.mending import mended
from misstep.algorithms.pruning import taught_from
from misstep.config.schema import LOGS
from misstep.data.logs.episodes import may_be_solved
from misstep.data.logs.importing import stored_episodes
from misstep.data.logs.tasks import first_mistake, keys_of, logged_key, read_logs, what_worked
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import Episode
from misstep.types.plan import Plan, solution_plan
from misstep.types.task import Task

TRIED = 4
"""This many of one task's good episodes are replayed, and as many failed ones."""
MOST_MISTAKES = 500


def from_episodes(examples: Examples) -> tuple[list[Task], list[Episode]]:
    """Return the training tasks that get a solution or look-ups, and failed attempts at solved tasks.

    Both are replayed and graded first.
    """
    tasks, stored = examples.runner.splits.train, _by_key(examples.runner)
    found: dict[str, Task] = {}
    logged = [
        (task, [episode for key in (task.fingerprint, *keys_of(task)) for episode in stored.get(key, [])])
        for task in tasks
    ]
    failed = []
    for task, episodes in logged:
        is_open = task.solution is None or task.is_logged
        if better := (_solved if is_open else _with_lookups)(examples, task, episodes):
            found[task.fingerprint] = better
        elif is_open:
            failed.append((task, episodes))
    examples.adopt([*found.values()])
    found |= {task.fingerprint: task for task in mended(examples, failed)}
    adopted = [found[task.fingerprint] for task in tasks if task.fingerprint in found]
    solutions = ((found.get(task.fingerprint) or examples.teachable(task), own) for task, own in logged)
    known = [(solved, episodes) for solved, episodes in solutions if solved]
    return adopted + _by_analogy(examples, adopted), _mistakes(examples, known)


def _by_key(runner: RolloutRunner) -> dict[str, list[Episode]]:
    config = runner.config
    wanted = {key for task in runner.splits.train for key in (task.fingerprint, *keys_of(task))}
    stored: dict[str, list[Episode]] = defaultdict(list)
    for episode in chain(
        *(stored_episodes(source, "warm_start.episodes") for source in config.warm_start.episodes),
        read_logs([config.tasks] if config.env == LOGS and config.tasks else [], "tasks"),
        read_logs(config.logs, "logs"),
    ):
        key = logged_key(episode, config.env != LOGS) if episode.origin else episode.task.fingerprint
        is_wanted = key in wanted and not episode.excluded
        if is_wanted and sum(may_be_solved(e) == may_be_solved(episode) for e in stored[key]) < TRIED:
            stored[key].append(episode)
    return stored


def _solved(examples: Examples, task: Task, episodes: list[Episode]) -> Task | None:
    # Where others had to look, an agent that only spoke was right by luck.
    has_calls = any(episode.steps for episode in episodes)
    successes = [e for e in episodes if may_be_solved(e) and (e.steps or not has_calls)]
    logged = (taught_from(examples, in_words_of(e, task), what_worked(e)) for e in successes if e.origin)
    played = [episode for episode in successes if not episode.origin]
    return next(filter(None, logged), None) or (examples.solved_by(task, played) if played else None)


def _mistakes(examples: Examples, known: list[tuple[Task, list[Episode]]]) -> list[Episode]:
    """Replay the logs' mistakes, one from each task before a second from any."""
    plans = [
        [(task, plan) for plan in dict.fromkeys(map(first_mistake, episodes)) if plan]
        for task, episodes in known
    ]
    in_turn = filter(None, chain.from_iterable(zip_longest(*plans)))
    return [*islice(filter(None, starmap(examples.mistaken, in_turn)), MOST_MISTAKES)]


def _with_lookups(examples: Examples, task: Task, episodes: list[Episode]) -> Task | None:
    tools = examples.runner.environments.studied
    has_reads = any(call.tool in tools and tools[call.tool].read_only for call in solution_plan(task))
    if (has_reads or examples.runner.config.env == LOGS) and task.fingerprint not in examples.runner.guessing:
        return None
    ranked = sorted(episodes, key=lambda episode: (not may_be_solved(episode), len(episode.steps)))
    return with_lookups(examples, task, ranked)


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
        lent = (after_reads(examples, reads, task) for reads in borrowed_plans(task, known))
        solved.append(next(filter(None, lent), None))
    return [*filter(None, solved)]
