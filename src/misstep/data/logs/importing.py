"""Importing logs, in two passes so that no conversation has to be kept.

A log with a line for each request repeats the conversation so far on every line. The first pass notes a hash
of every beginning of every conversation, and the second drops the lines that are only such a beginning.
"""

import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from misstep.core import limits
from misstep.core.errors import UserError
from misstep.core.files import new_file
from misstep.core.values import as_data, shorten
from misstep.data.episode_files import conversation_lines, read_episodes
from misstep.data.logs.conversations import (
    KNOWN,
    Conversation,
    read_conversations,
)
from misstep.data.logs.episodes import episodes_of
from misstep.data.logs.records import Record, read_records
from misstep.data.logs.sessions import whole_records
from misstep.data.redaction import Redactor
from misstep.plugins import generated_rows
from misstep.types.episode import Episode
from misstep.types.messages import ASSISTANT, SYSTEM

QUOTED_CHARS = 2_000
PEEKED = 3
"""This many records tell episodes from a log, in case the first is damaged."""
UNREAD, MOST_COUNTS = "left out, since it is not understood: ", 50


def rejects_file(out: Path) -> Path:
    return out.with_name(f"{out.stem}.rejected.jsonl")


def import_logs(paths: Sequence[Path], out: Path, personal: bool) -> Counter[str]:
    """Import logs into `out`, and return named counts. Rejected lines go to `rejects_file(out)`."""
    counts = Counter({"conversations": 0, "episodes": 0, "rejected": 0})
    try:
        with new_file(out) as episodes, new_file(rejects_file(out)) as rejects:

            def reject(record: Record, why: str) -> None:
                line = {"place": record.place, "reason": why, "text": _quoted(record, personal)}
                rejects.write(json.dumps(line) + "\n")

            for conversation in _imported(paths, personal, counts, reject):
                episodes.writelines(conversation_lines(conversation))
    finally:
        if not (counts["rejected"] and counts["episodes"]):
            rejects_file(out).unlink(missing_ok=True)
    return counts


def _imported(
    paths: Sequence[Path], personal: bool, counts: Counter[str], on_reject: Callable[[Record, str], None]
) -> Iterator[Iterator[Episode]]:
    """Yield each conversation's episodes."""
    index = _Index(talk for _, talk in _conversations(paths, lambda record, why: None))
    first: list[str] = []

    def reject(record: Record, why: str) -> None:
        counts["rejected"] += 1
        first[:] = first or [f" {record.place}: {why}."]
        on_reject(record, why)

    def counted(place: str, talk: Conversation) -> Iterator[Episode]:
        redactor = Redactor(personal)
        for episode in episodes_of(place, talk, redactor, counts):
            counts["episodes"] += 1
            yield episode
        counts["values redacted"] += redactor.count

    for record, talk in _conversations(paths, reject):
        if index.goes_on(talk):
            counts["lines that a later one repeats"] += 1
            continue
        counts["conversations"] += 1
        for kind, count in talk.unread.items():
            name = f"{UNREAD}{Redactor(personal).clean(kind)}"
            counts[name if name in counts or len(counts) < MOST_COUNTS else f"{UNREAD}others"] += count
        yield counted(record.place, talk)
    if not counts["episodes"]:
        raise UserError(
            f"No conversation could be read from {', '.join(map(str, paths))}.{''.join(first)} "
            f'Each line should be like {{"messages": [...]}}. The known forms are {KNOWN}.'
        )


class _Index:
    """The index takes eight bytes for each message, and 24 for each line that says what its request used."""

    def __init__(self, talks: Iterator[Conversation]) -> None:
        beginnings, usage = array("q"), array("q")
        for talk in talks:
            *earlier, last = _hashes(talk)
            beginnings.extend(earlier)
            if used := talk.messages[-1].usage:
                usage.extend((last, *used))
        self._beginnings = np.frombuffer(beginnings, np.int64)
        self._beginnings.sort()
        rows = np.frombuffer(usage, np.int64).reshape(-1, 3)
        order = rows[:, 0].argsort()
        self._requests, self._usage = rows[order, 0], rows[order, 1:]

    def goes_on(self, talk: Conversation) -> bool:
        """Return whether another line continues this one. If not, give its replies their own lines' usage."""
        hashes = _hashes(talk)
        if _place_of(hashes[-1], self._beginnings) is not None:
            return True
        for message, key in zip(talk.messages, hashes, strict=True) if len(self._requests) else ():
            if message.role == ASSISTANT and (place := _place_of(key, self._requests)) is not None:
                message.usage = message.usage or tuple(self._usage[place].tolist())
        return False


def _place_of(key: int, keys: np.ndarray) -> int | None:
    place = int(keys.searchsorted(key))
    return place if place < len(keys) and keys[place] == key else None


def _hashes(talk: Conversation) -> list[int]:
    """Hash the conversation up to each message. System messages often hold the time, so they do not count."""
    hashes, key = [], hash(talk.session)
    for message in talk.messages:
        if message.role != SYSTEM:
            calls = ((call.id, call.name, repr(call.arguments)) for call in message.calls)
            key = hash((key, message.role, message.text, message.call_id, *calls))
        hashes.append(key)
    while len(hashes) > 1 and hashes[-2] == key:  # A system message at the end.
        hashes.pop()
        talk.messages.pop()
    return hashes


def _conversations(
    paths: Sequence[Path], reject: Callable[[Record, str], None]
) -> Iterator[tuple[Record, Conversation]]:
    for record in (record for path in paths for record in whole_records(path)):
        try:
            if record.problem:
                raise ValueError(record.problem)
            limits.check_size(record.value)
            talks = read_conversations(record.value)
        except ValueError as error:
            reject(record, str(error))
        else:
            yield from ((record, talk) for talk in talks)


def _quoted(record: Record, personal: bool) -> str:
    redactor = Redactor(personal)
    text = record.text[: 2 * QUOTED_CHARS]
    redactor.learn(text)
    return shorten(redactor.clean(text), QUOTED_CHARS)


def stored_episodes(source: str, key: str, warnings: list[str] | None = None) -> Iterator[Episode]:
    """Read a file of episodes, or import a log, or the logs that a function named as `path.py:name` yields.

    `key` is the setting that names the source.
    """
    if source.rpartition(":")[0].endswith(".py"):
        yield from _generated(source, key)
    elif _holds_episodes(Path(source)):
        yield from read_episodes(source)
    else:
        counts, first = Counter[str](), list[str]()

        def reject(record: Record, why: str) -> None:
            first[:] = first or [f"{record.place}: {why}"]

        yield from chain.from_iterable(_imported([Path(source)], False, counts, reject))
        if first and warnings is not None:
            warnings.append(
                f"{counts['rejected']} lines are left out, since they cannot be read. {first[0]}."
            )


def _holds_episodes(path: Path) -> bool:
    values = (record.value for record in islice(read_records(path), PEEKED))
    return any(isinstance(value, dict) and value.keys() >= {"version", "task"} for value in values)


def _generated(source: str, key: str) -> Iterator[Episode]:
    for place, value in generated_rows(source, key, "log"):
        try:
            limits.check_size(value)
            talk = max(read_conversations(as_data(value)), key=lambda talk: len(talk.messages))
        except ValueError as error:
            raise UserError(f'{place}: {error}. Yield chat logs such as {{"messages": [...]}}.') from None
        yield from episodes_of(place, talk, Redactor(personal=False))
