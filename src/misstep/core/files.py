"""Reading users' text files, and writing ours so that a kill never leaves half of one."""

import gzip
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from misstep.core.errors import UserError


def read_text(path: Path) -> str:
    """Return the file's text, from UTF-8, UTF-16 or UTF-32."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path.") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def open_text(path: Path) -> TextIO:
    """Open a text file, gzipped or not, that may not fit in memory. Undecodable bytes become surrogates."""
    try:
        raw = cast(BinaryIO, gzip.open(path) if path.suffix == ".gz" else path.open("rb"))  # noqa: SIM115
        encoding = json.detect_encoding(raw.read(4))
        raw.seek(0)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}. Check the path.") from None
    return io.TextIOWrapper(raw, encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each value in a JSONL file, with its place as `file:line`."""
    with open_text(path) as lines:
        yield from _json_lines(path, lines)


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield f"{path}:{number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            why = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(
                f"{path}:{number}: not valid JSON ({why}). Write one whole JSON object on each line."
            ) from None


def write_text(path: Path, text: str) -> None:
    with new_file(path) as file:
        file.write(text)


@contextmanager
def new_file(path: Path) -> Iterator[TextIO]:
    """Open a scratch file that takes the place of `path` only once the block has finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Make a scratch folder that takes the place of `path` only once the block has finished."""
    partial = path.with_name(f".{path.name}.partial")
    old = path.with_name(f".{path.name}.old")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.rglob("*"):
            if file.is_file():
                _sync(file)
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        partial.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def append_line(path: Path, line: str) -> None:
    """Append to a private file, in place of any half line that a kill or a full disk left."""
    make_private(path)
    with path.open("r+b") as file:
        end = file.seek(0, 2)
        while end:
            start = file.seek(max(0, end - 65536))
            if (last := file.read(end - start).rfind(b"\n")) >= 0:
                end = start + last + 1
                break
            end = start
        file.seek(end)
        file.truncate()
        file.write(line.encode() + b"\n")


def make_private(path: Path) -> None:
    """Create a file if it is not there, and let only its owner read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    if path.is_file() and path.stat().st_mode & 0o007:  # One that only a group can read was set up so.
        path.chmod(0o600)


def check_version(where: object, version: object, newest: int) -> None:
    if not isinstance(version, int):
        raise UserError(f"{where}: no format version, so misstep did not write this. Check the path.")
    if version > newest:
        raise UserError(
            f"{where}: format version {version} is newer than this release reads. Upgrade misstep."
        )


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON object that misstep wrote, and check its format version."""
    try:
        data = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path}: damaged ({error}). Restore it from a copy, or write it again.") from None
    check_version(path, data.get("version") if isinstance(data, dict) else None, newest)
    return data


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
