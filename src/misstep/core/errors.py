"""Errors meant for the user: they say where, what and how to fix it, and print without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The user can put this right, in their files, settings or machine."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a ' Did you mean ...?' sentence, or nothing when no known name is close."""
    by_case = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), by_case, n=1)
    return f" Did you mean `{by_case[close[0]]}`?" if close else ""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether memory ran out. torch has a class for that on a GPU, and only a message on a CPU."""
    phrases = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory")
    has_phrase = isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)
    return has_phrase or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
