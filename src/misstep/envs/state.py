"""Reading an environment's state as JSON data, for grading to compare."""

import dataclasses
import enum
import inspect
import sqlite3
import sys
import unicodedata
from collections import Counter, deque
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from misstep.core import limits
from misstep.core.errors import UserError
from misstep.core.values import MAX_DEPTH, as_data, as_json
from misstep.envs.frameworks import is_framework_tool

UNREADABLE = "<unreadable>"
"""This stands for a client, a connection or a library's object, behind which anything may have changed."""
VALUE_MODULES = {"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"}
CONNECTION_MODULES = {"_io", "_dbm", "_gdbm", "dbm", "ftplib", "http", "imaplib", "mmap", "shelve", "smtplib"}
CONNECTION_MODULES |= {"socket", "ssl", "subprocess", "tempfile", "urllib", "xmlrpc"}
"""The standard library's other objects, such as locks and loggers, hold no state that a task is about."""
DIGITS = 12
"""Floats are compared to this many digits, since the order of a sum changes the last few."""


def state_of(attributes: Mapping[str, Any], package: str) -> dict[str, Any]:
    """Read attributes or globals, private ones too. `package` is the environment's own top-level package."""
    return _Reader(package).fields(attributes, ())


def comparable(snapshot: Any) -> Any:
    """Read what a user's `snapshot()` returned."""
    return _Reader("").read(as_data(snapshot), ())


def is_state(value: Any) -> bool:
    """Return whether an attribute holds data or leads to some, unlike a function, a module or a lock."""
    if value is None or isinstance(value, int | float | str | bytes | bytearray | enum.Enum):
        return True
    if isinstance(value, list | tuple) and value and is_framework_tool(value[0]):
        return False
    if isinstance(value, Mapping | list | tuple | set | frozenset | deque | SimpleNamespace):
        return True
    if isinstance(value, sqlite3.Connection):
        return True
    if callable(value) or inspect.ismodule(value) or is_framework_tool(value):
        return False
    package = _package_of(type(value))
    return package not in sys.stdlib_module_names or package in VALUE_MODULES | CONNECTION_MODULES


def holds_unreadable(state: Any) -> bool:
    if isinstance(state, dict | list):
        return any(map(holds_unreadable, state.values() if isinstance(state, dict) else state))
    return bool(state == UNREADABLE)


def database_files(attributes: Mapping[str, Any]) -> set[str]:
    connections = (value for value in attributes.values() if isinstance(value, sqlite3.Connection))
    return {
        file for database in connections for _, _, file in _rows(database, "PRAGMA database_list") if file
    }


class _Reader:
    def __init__(self, package: str) -> None:
        self._package, self._room = package, limits.VALUES

    def fields(self, attributes: Mapping[str, Any], within: tuple[int, ...]) -> dict[str, Any]:
        return {
            name: self.read(value, within)
            for name, value in attributes.items()
            if not name.startswith("__") and is_state(value)
        }

    def read(self, value: Any, within: tuple[int, ...]) -> Any:
        self._spend(1)
        if value is None or type(value) in (int, bool):
            return value
        if isinstance(value, str) and not isinstance(value, enum.Enum):
            return str(value) if value.isascii() else unicodedata.normalize("NFC", as_data(value))
        if isinstance(value, float):
            return as_data(float(value) if value.is_integer() else float(f"{value:.{DIGITS}g}"))
        if id(value) in within or len(within) > MAX_DEPTH:
            return "..."
        within = (*within, id(value))
        if isinstance(value, Mapping):
            return {self.read(str(key), ()): self.read(item, within) for key, item in value.items()}
        if isinstance(value, list | tuple | deque):
            return [self.read(item, within) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((self.read(item, within) for item in value), key=as_json)
        if isinstance(value, sqlite3.Connection):
            return self._tables(value, within)
        if not is_state(value):
            return None
        kind = type(value)
        if isinstance(value, int | bytes | bytearray | enum.Enum) or _package_of(kind) in VALUE_MODULES:
            return as_data(value)
        if _package_of(kind) == "pandas" or hasattr(kind, "__array__"):
            self._spend(size if isinstance(size := getattr(value, "size", 0), int) else 0)
            return _Reader(self._package).read(as_data(value), within)
        is_record = dataclasses.is_dataclass(value) or isinstance(value, BaseModel | SimpleNamespace)
        if is_record or _package_of(kind) == self._package or not _is_library(str(kind.__module__)):
            return self.fields(attributes_of(value), within)
        return UNREADABLE

    def _tables(self, database: sqlite3.Connection, within: tuple[int, ...]) -> Any:
        """Read each table's rows by their primary key, or else as counts, so that order does not matter."""
        tables: dict[str, Any] = {}
        try:
            listing = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
            for (name,) in _rows(database, listing):
                columns = _rows(database, "SELECT name, pk FROM pragma_table_info(?)", name)
                names = ", ".join(_quoted(column) for column, _ in columns)
                most = self._room // len(columns) + 1
                rows = self.read(
                    _rows(database, f"SELECT {names} FROM {_quoted(name)} LIMIT ?", most), within
                )
                keys = [place for place, (_, is_key) in enumerate(columns) if is_key]
                by_key = {as_json([row[place] for place in keys]): row for row in rows}
                tables[name] = by_key if keys else dict(Counter(map(as_json, rows)))
        except sqlite3.Error:  # It is closed, or belongs to another thread.
            return UNREADABLE
        return tables

    def _spend(self, values: int) -> None:
        self._room -= values
        if self._room < 0:
            raise UserError(
                f"`env`: its state has more than {limits.VALUES:,} values. Give it a `snapshot()` that "
                "returns only what tools can change."
            )


def attributes_of(value: Any) -> dict[str, Any]:
    slots = (name for base in type(value).__mro__ for name in getattr(base, "__slots__", ()))
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(
        value, "__dict__", {}
    )


def _rows(database: sqlite3.Connection, query: str, *parameters: Any) -> list[Any]:
    cursor = database.cursor()
    cursor.row_factory = None  # The user's may make dicts.
    return cursor.execute(query, parameters).fetchall()


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@cache
def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or "-packages" in file
