"""Plans that lie an edit or two from a group's failed attempts.

Each attempt may get another part of a task right, and a pass/fail checker does not say which. But running a
plan costs far less than sampling one, so the attempts' changes are tried in other combinations.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from misstep.algorithms.splice import spliced
from misstep.types.episode import Episode, Step
from misstep.types.plan import Plan
from misstep.types.tools import ENDINGS

Changes = tuple[str, ...]
"""These are the actions of an attempt's changes, in order."""


def edited_plans(episodes: Sequence[Episode]) -> Iterator[Plan]:
    """Yield plans in which a change is dropped, or one that another attempt made is swapped in or added.

    Fewer edits come first, and so do changes that more attempts made.
    """
    logs = [[step for step in e.steps if step.ok and step.tool not in ENDINGS] for e in episodes]
    ways = {s.action: _way_to(s, log) for log in reversed(logs) for s in reversed(log) if _is_change(s)}
    made = [tuple(dict.fromkeys(step.action for step in log if _is_change(step))) for log in logs]
    pool = [action for action, _ in Counter(action for changes in made for action in changes).most_common()]
    looking = [[step for step in log if step.read_only and not step.uses] for log in logs[:1]]
    waiting, seen = deque(dict.fromkeys(made)), set(made)
    while waiting:
        for changes in _neighbours(waiting.popleft(), pool):
            if changes not in seen:
                seen.add(changes)
                waiting.append(changes)
                yield spliced([ways[action] for action in changes] or looking)


def _is_change(step: Step) -> bool:
    return not (step.read_only or step.routine)


def _way_to(change: Step, log: list[Step]) -> list[Step]:
    """Return the change and what came before it, less the other changes that nothing there refers to."""
    way, needed = [], {change.number}
    for step in reversed(log):
        if step.number in needed or (step.number < change.number and not _is_change(step)):
            needed.update(step.uses)
            way.append(step)
    return way[::-1]


def _neighbours(changes: Changes, pool: list[str]) -> Iterator[Changes]:
    yield from (changes[:place] + changes[place + 1 :] for place in range(len(changes)))
    for action in (action for action in pool if action not in changes):
        yield from ((*changes[:place], action, *changes[place + 1 :]) for place in range(len(changes) + 1))
