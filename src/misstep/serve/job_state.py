"""Carrying an environment's state over to a new instance, when a job goes on after a pause or a crash.

A new instance has been `reset`, and the job's finished calls must not be made again. So the journal keeps
what they changed, and whatever turns out to be back at its start is put right, or else stops the job.
"""

import ast
from contextlib import suppress
from typing import Any

from misstep.core.errors import UserError
from misstep.core.keys import digest
from misstep.envs.classes import PlainEnvironment
from misstep.types.protocols import Unavailable

MOST_CHARS = 1_000_000
SNAPSHOT = "snapshot()"
Changes = dict[str, dict[str, Any]]
"""Each changed attribute has the hash of its `start`, and its `value` if that can be written."""


async def hashes(env: PlainEnvironment) -> dict[str, str]:
    with suppress(UserError, Unavailable):  # State that is too large to read lives in a database.
        state = await env.attribute_state()
        if await env.inspect(lambda instance: hasattr(instance, "snapshot")):
            state[SNAPSHOT] = await env.state()
        return {name: digest(value) for name, value in state.items()}
    return {}


async def changes_since(start: dict[str, str], env: PlainEnvironment) -> Changes:
    now = await hashes(env)
    changed = [name for name in now if now[name] != start.get(name)]
    attributes = env.attributes
    is_tree = _has_no_aliases(list(attributes.values()), set())
    return {
        name: {"start": start.get(name), "value": is_tree and _written(attributes, name)} for name in changed
    }


async def restore(changes: Changes, env: PlainEnvironment) -> None:
    """Bring the instance to the recorded state, or raise UserError if part of that is lost."""
    lost = _lost(changes, await hashes(env))
    env.restore({name: ast.literal_eval(changes[name]["value"]) for name in lost if changes[name]["value"]})
    if lost and (lost := _lost(changes, await hashes(env))):
        raise UserError(
            f"The job cannot go on: what its steps did to `{lost[0]}` was lost when its tools were made "
            "anew. Keep that state outside the process, and have `reset` connect to it."
        )


def _lost(changes: Changes, now: dict[str, str]) -> list[str]:
    """Name what is back at its start. Anything else was read from outside, where others may change it."""
    return [name for name, change in changes.items() if now.get(name) == change["start"]]


def _written(attributes: dict[str, Any], name: str) -> str | None:
    """Return the attribute as a Python literal, if that reads back as the very same."""
    with suppress(KeyError, ValueError, SyntaxError, TypeError, RecursionError):
        value = attributes[name]
        if _is_literal(value) and len(text := repr(value)) <= MOST_CHARS and ast.literal_eval(text) == value:
            return text
    return None


def _is_literal(value: Any) -> bool:
    if type(value) in (dict, list, tuple, set):
        return all(map(_is_literal, value.items() if isinstance(value, dict) else value))
    return type(value) in (str, bytes, int, float, bool, type(None))


def _has_no_aliases(value: Any, seen: set[int]) -> bool:
    """Return whether no list, dict or set is held twice. Written out, it would become two."""
    if not isinstance(value, dict | list | set | tuple):
        return True
    if id(value) in seen:
        return isinstance(value, tuple)
    seen.add(id(value))
    return all(_has_no_aliases(item, seen) for item in (value.values() if isinstance(value, dict) else value))
