"""Finding the ids in a call that nothing in the conversation shows. To teach them is to teach guessing."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

from misstep.core.values import as_json
from misstep.render.shortening import IDENTIFIER
from misstep.types.episode import Episode, Step
from misstep.types.messages import Message
from misstep.types.tools import Tool

OPAQUE = re.compile(r"[^\s@]+@[^\s@]+\.\w+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
"""An email address or a UUID is an id, whatever its argument is called."""
ESCAPE = re.compile(r"\\[nrt]")


def visible_text(messages: Iterable[Message], tools: Iterable[Tool]) -> str:
    """Join all that a planner can copy from. Its own earlier calls are no source."""
    parts = [f"{message.text} {ESCAPE.sub(' ', as_json(message.result))}" for message in messages]
    return " ".join([*parts, *(f"{tool.description} {as_json(tool.parameters)}" for tool in tools)])


def unseen_ids(arguments: Any, visible: Callable[[], str]) -> list[str]:
    """Return the literal ids among a call's arguments that the text does not hold, each as `name=value`."""
    return [
        f"{name}={as_json(value)}" for name, value in _ids(arguments, "") if not _holds(visible(), str(value))
    ]


def guessed_ids(episode: Episode, steps: Iterable[Step], tools: Collection[Tool]) -> list[str]:
    """Return the ids in these steps' calls that nothing before them in the conversation shows."""
    numbers = {str(step.number) for step in steps}
    return [
        guess
        for place, message in enumerate(episode.messages)
        for call in (message.calls if place > episode.opening else ())
        if call.id in numbers
        for guess in unseen_ids(call.arguments, partial(visible_text, episode.messages[:place], tools))
    ]


def _holds(text: str, value: str) -> bool:
    if value.isdigit():
        return bool(re.search(rf"(?<!\d)(?<!\d\.){value}(?!\.?\d)", text))
    return bool(re.search(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", text, re.IGNORECASE))


def _ids(value: Any, name: str) -> Iterator[tuple[str, str | int]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _ids(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _ids(item, name)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        has_digit = any(character.isdigit() for character in str(value))
        if OPAQUE.fullmatch(str(value)) or (has_digit and IDENTIFIER.fullmatch(name)):
            yield name, value
