"""The JSON values in a log, one at a time, however large the file is."""

import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import ijson

from misstep.core import limits
from misstep.core.files import open_text
from misstep.core.values import as_data, one_line

SURROGATE = re.compile("[\udc80-\udcff]")
HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")
"""This matches what may be half a surrogate pair. A logger that cuts text can leave one, unfit to store."""
PEEK_CHARS = 4096
DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
DEEPEST = 8 * limits.DEPTH
"""An item that is only somewhat too deep is read and rejected, so that the items after it still import."""
ARRAY = re.compile(r"\s*\[")
INDENTED = re.compile(r"\s*\{\s*\n")


class Record(NamedTuple):
    place: str
    value: Any = None
    problem: str = ""
    text: str = ""


def read_records(path: Path) -> Iterator[Record]:
    """Read JSON lines, or else one JSON array, or indented objects one after another."""
    with open_text(path) as file:
        try:
            start = file.read(PEEK_CHARS)
            file.seek(0)
            is_array = bool(ARRAY.match(start)) and not _has_lines(file)
            file.seek(0)
            if is_array or INDENTED.match(start):
                yield from _items(path, file, "item" if is_array else "")
            else:
                yield from _lines(path, file)
        except (EOFError, zlib.error, OSError) as error:
            yield Record(str(path), problem=f"the rest of the file cannot be read ({error})")


def _has_lines(file: TextIO) -> bool:
    """Return whether each line is an array of messages, and not part of one array."""
    first = ""
    while not first.strip() and (line := file.readline(limits.LINE_CHARS)):
        first = line
    return first.rstrip().endswith("]") and first.endswith("\n") and bool(file.read(PEEK_CHARS).strip())


def _lines(path: Path, file: TextIO) -> Iterator[Record]:
    number = 0
    while line := file.readline(limits.LINE_CHARS + 1):
        place = f"{path}:{(number := number + 1)}"
        if len(line.rstrip("\n")) > limits.LINE_CHARS:
            yield Record(place, problem=limits.TOO_LONG)
            while line and not line.endswith("\n"):
                line = file.readline(limits.LINE_CHARS)
        elif not line.isascii() and SURROGATE.search(line):
            yield Record(place, problem="not UTF-8 text", text=line)
        elif line := line.lstrip("\ufeff").strip():  # Files that were joined keep their marks.
            yield _parsed(place, line)


def _parsed(place: str, line: str) -> Record:
    try:
        limits.check_json(line)
    except ValueError as error:
        return Record(place, problem=str(error), text=line)
    try:
        value = json.loads(line, strict=False, parse_constant=str)
        if HALF_CHARACTER.search(line):
            limits.check_size(value)
            value = as_data(value)
        return Record(place, value, text=line)
    except RecursionError:
        return Record(place, problem=limits.TOO_DEEP, text=line)
    except ValueError as error:
        why = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return Record(place, problem=f"not valid JSON ({why})", text=line)


def _items(path: Path, file: TextIO, prefix: str) -> Iterator[Record]:
    source, number = _Bounded(file), 0
    try:
        events = _limited(ijson.basic_parse(source, use_float=True, multiple_values=True), len(prefix) > 0)
        for number, value in enumerate(ijson.items(ijson.parse(events), prefix), 1):
            source.since = 0
            yield Record(f"{path}, item {number}", value)
    except (ijson.JSONError, ValueError) as error:
        why = one_line(str(error).partition("\n")[0])
        yield Record(f"{path}, item {number + 1}", problem=f"the file cannot be read from here on ({why})")


def _limited(events: Iterator[tuple[str, Any]], outer: int) -> Iterator[tuple[str, Any]]:
    """Stop at an item that is too deep or too large. ijson's memory grows with the square of the depth."""
    depth = values = 0
    for event in events:
        depth += DEPTH_CHANGES.get(event[0], 0)
        values = values + 1 if depth > outer else 0
        if depth > DEEPEST or values > limits.VALUES:
            raise ValueError(f"an item is {limits.TOO_DEEP if depth > DEEPEST else limits.TOO_MANY}")
        yield event


class _Bounded(io.RawIOBase):
    """This stream gives the text as UTF-8, until one item has taken more than a line may."""

    def __init__(self, file: TextIO) -> None:
        self._file, self.since = file, 0

    def read(self, size: int = -1) -> bytes:
        if self.since > limits.LINE_CHARS:
            raise ValueError(f"an item is {limits.TOO_LONG}")
        text = self._file.read(size)
        self.since += len(text)
        return text.encode(errors="surrogateescape")

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer) // 4)
        buffer[: len(data)] = data
        return len(data)
