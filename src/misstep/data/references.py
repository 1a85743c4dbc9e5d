"""Finding the arguments that were copied from an earlier result."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from misstep.types.plan import Reference

MOST_VALUES = 500
"""Only this many values of one result are indexed. A plan could not pick the right one out of more."""
PLAIN_BELOW = 100
"""A smaller number turns up by chance, so it is taken as copied only where the names agree."""

Path = tuple[str | int, ...]


class Results:
    def __init__(self, goal: str) -> None:
        self._goal = goal.casefold()
        self._places: dict[tuple[type, Any], dict[str | None, Reference]] = {}
        """Each value has its first place under each field's name."""

    def add(self, number: int, result: Any) -> None:
        for path, value in islice(_leaves(result, ()), MOST_VALUES):
            self._places.setdefault((type(value), value), {}).setdefault(
                _field(path), Reference(number, path)
            )

    def traced(self, value: Any, name: str = "") -> Any:
        """Return the value, with a reference for each part that came from a result and not from the goal."""
        if isinstance(value, dict):
            return {key: self.traced(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.traced(item, name) for item in value]
        places = self._places.get((type(value), value))
        if not places or re.search(rf"(?<!\w){re.escape(str(value).casefold())}(?!\w)", self._goal):
            return value
        named = (place for field, place in places.items() if _agrees(field, name))
        is_plain = len(value) < 3 if isinstance(value, str) else abs(value) < PLAIN_BELOW
        # The first result that held it is where it came from. Later ones only repeat it.
        return next(named if is_plain else iter(places.values()), value)


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    elif value not in (None, "") and not isinstance(value, bool):
        yield path, value


def _field(path: Path) -> str | None:
    """Name the field that a value stands in, or return None if it is the whole result."""
    return next((part.lower() for part in reversed(path) if isinstance(part, str)), "") if path else None


def _agrees(field: str | None, argument: str) -> bool:
    return field is None or field.endswith("id") or bool(field and field in argument.lower())
