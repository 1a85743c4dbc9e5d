"""Giving a list's items places that last, so that one which comes or goes does not move the others.

A list that never changes its length, such as a board or a row, is read by position.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from misstep.rewards.leaves import ABSENT, Leaves, leaves

MOST_PAIRS = 10_000
"""If more pairs of a changed item and a free place would have to be compared, the items count as new."""


class Places:
    """These are the places that items have while a solution runs."""

    def __init__(self, states: Sequence[Leaves]) -> None:
        self._trees: list[Any] = [_tree(states[0])]
        for state in states[1:]:
            self._trees.append(_placed(_tree(state), self._trees, is_next=True))
        placed = zip(states, map(leaves, self._trees), strict=True)
        self.states = [state if state == arranged else arranged for state, arranged in placed]

    def of(self, state: Leaves) -> Leaves:
        """Return an attempt's state, with each item where the solution has it."""
        return leaves(_placed(_tree(state), self._trees, is_next=False))


def _placed(value: Any, known: list[Any], is_next: bool) -> Any:
    """Arrange a value like its known forms. `is_next` says that it follows the last of them."""
    kind = dict if isinstance(value, dict) else list
    if not (isinstance(value, kind) and (known := [form for form in known if isinstance(form, kind)])):
        return value
    if (same := next((form for form in reversed(known) if form == value), None)) is not None:
        return same
    if isinstance(value, dict):
        return {k: _placed(item, [f[k] for f in known if k in f], is_next) for k, item in value.items()}
    if all(type(form) is list and len(form) == len(value) for form in known):
        return [_placed(item, [form[i] for form in known], is_next) for i, item in enumerate(value)]
    at = [[f[i] for f in known if i < len(f) and f[i] is not ABSENT] for i in range(max(map(len, known)))]
    # Where a solution has removed an item, the one that it adds later is another, however like it.
    editable = [i for i, item in enumerate(known[-1]) if item is not ABSENT] if is_next else range(len(at))
    places, arranged = _matched(value, at, editable), _Placed([ABSENT] * len(at))
    for index, item in enumerate(value):
        if index in places:
            arranged[places[index]] = _placed(item, at[places[index]], is_next)
        else:
            arranged.append(item)
    return arranged


def _matched(items: list[Any], at: list[list[Any]], editable: Sequence[int]) -> dict[int, int]:
    """Map items to the places that held their equal, or else one that shares over half of their values."""
    by_text = defaultdict(list)
    for place in reversed(range(len(at))):
        for text in map(repr, _distinct(at[place])):
            by_text[text].append(place)
    owners: dict[int, int] = {}
    loose = {}
    for index, item in enumerate(items):
        equals = by_text[repr(item)]
        while equals and equals[-1] in owners:
            equals.pop()
        if equals:
            owners[equals.pop()] = index
        else:
            loose[index] = leaves(item)
    free = [place for place in editable if place not in owners]
    free = free if 0 < len(loose) * len(free) <= MOST_PAIRS else []
    held = [(place, leaves(form)) for place in free for form in _distinct(at[place])]
    unlike = ((_distance(own, form), index, place) for index, own in loose.items() for place, form in held)
    for distance, index, place in sorted(unlike):
        if distance < 0.5 and index in loose and place not in owners:
            owners[place] = index
            del loose[index]
    return {index: place for place, index in owners.items()}


class _Placed(list[Any]):
    """This list has each item at its place, and `ABSENT` at the others."""


def _distinct(forms: list[Any]) -> Iterable[Any]:
    return {id(form): form for form in forms}.values()  # An unchanged item is shared between states.


def _distance(one: Leaves, other: Leaves) -> float:
    return 1 - len(one.items() & other.items()) / max(len(one), len(other))


def _tree(state: Leaves) -> Any:
    """Rebuild a state from its leaves, which list each container before its contents."""
    nodes = {path: value() if isinstance(value, type) else value for path, value in state.items()}
    for path, node in nodes.items():
        if path and isinstance(parent := nodes[path[:-1]], list):
            parent.append(node)
        elif path:
            parent[path[-1]] = node
    return nodes[()]
