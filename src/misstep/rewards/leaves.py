"""A state as a flat map from each path to its value, which is how states are compared."""

from collections.abc import Iterable, Iterator
from typing import Any

Path = tuple[str | int, ...]
Leaves = dict[Path, Any]
ABSENT = object()


def leaves(state: Any) -> Leaves:
    return dict(_walk(state, ()))


def changes(before: Leaves, after: Leaves) -> Leaves:
    paths = before.keys() | after.keys() if before != after else ()
    return {path: value for path in paths if (value := after.get(path, ABSENT)) != before.get(path, ABSENT)}


def private_parts(paths: Iterable[Path]) -> frozenset[Path]:
    """Return the private attributes that these paths lie within."""
    ends = ((path, next((i for i, part in enumerate(path, 1) if is_private(part)), 0)) for path in paths)
    return frozenset(path[:end] for path, end in ends if end)


def without(state: Leaves, noise: frozenset[Path]) -> Leaves:
    if not (lengths := {len(path) for path in noise}):
        return state
    return {path: value for path, value in state.items() if not any(path[:n] in noise for n in lengths)}


def is_private(name: str | int) -> bool:
    return isinstance(name, str) and name.startswith("_")


def _walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict | list):
        # Marks the container itself, so that an empty one differs from none at all.
        yield path, dict if isinstance(value, dict) else list
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*path, key))
    elif value is not ABSENT:
        yield path, value
