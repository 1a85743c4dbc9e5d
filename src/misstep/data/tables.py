"""The rows of a file of tasks, in whichever format it was saved."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from misstep.core import limits
from misstep.core.errors import UserError, describe
from misstep.core.files import read_text
from misstep.core.values import one_line, shorten
from misstep.core.yaml import read_yaml_rows
from misstep.data.cells import Cell

Rows = Iterator[tuple[str, Any]]
"""Each row comes with its place, for error messages."""
DELIMITERS = ",;\t|"
TITLE_ROWS = 20
SPACE = re.compile(r"\s*")
WRAPPERS = ("tasks", "data")
BINARY = (".xlsx", ".xls", ".ods", ".numbers", ".gz", ".zip")


def folded(name: object) -> str:
    """Fold a name, so that it is equal for `Follow ups`, `follow_ups` and `followups`."""
    return re.sub(r"[\s_-]", "", str(name)).casefold()


def read_rows(source: str, goal: str, is_exact: bool = True) -> Rows:
    """Read the rows of a file or dataset. `goal` is the column by which a table's header is found."""
    path = Path(source)
    suffix = path.suffix.lower()
    if not path.is_file() and (not path.is_absolute() or Path(source.partition("#")[0]).is_dir()):
        return _dataset(source)
    if suffix in BINARY:
        raise UserError(f"{path}: misstep does not read {suffix} files. Save the tasks as CSV or JSONL.")
    if suffix in (".parquet", ".pq"):
        return _parquet(path)
    if suffix in (".yaml", ".yml"):
        return read_yaml_rows(path, "tasks", is_exact)
    text = read_text(path)
    if suffix in (".csv", ".tsv", ".tab") or (suffix == ".txt" and text.lstrip()[:1] not in "[{"):
        return _table(path, text, goal)
    return _Json(path, text).rows(goal)


class _Json:
    """This reads one JSON object after another, on lines or not, or an array of them."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text, self.at, self.line, self.counted = path, text, 0, 1, 0
        self.decoder = json.JSONDecoder(object_pairs_hook=_once_each, parse_constant=_no_constant)

    def rows(self, goal: str) -> Rows:
        is_wrapped = self._enters_wrapper(goal)
        is_array = self._takes("[")
        while self._next() and not (is_array and self._next() == "]"):
            yield self._value()
            self._takes(",")
        if is_array and not self._takes("]"):
            raise UserError(f"{self._place()}: the list of tasks is not closed here. Is the file cut short?")
        while is_wrapped and self._takes(","):
            self._value(), self._takes(":"), self._value()
        if is_wrapped and not self._takes("}"):
            raise UserError(f"{self._place()}: the object is not closed here. Is the file cut short?")
        if self._next():
            raise UserError(f"{self._place()}: there is more after the list of tasks. Keep only the list.")

    def _enters_wrapper(self, goal: str) -> bool:
        """Move to the list of tasks, if the file is an object that has one among other keys."""
        mark = "{"
        with suppress(UserError):
            while self._takes(mark) and folded(name := self._value()[1]) != folded(goal) and self._takes(":"):
                if folded(name) in WRAPPERS and self._next() == "[":
                    return True
                mark = ","
                self._value()
        self.at, self.line, self.counted = 0, 1, 0
        return False

    def _value(self) -> tuple[str, Any]:
        self._next()
        place, start = self._place(), self.at
        try:
            value, self.at = self.decoder.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            if self.text.startswith(("//", "#", "```"), start):
                raise UserError(
                    f"{place}: JSON has no comments or Markdown fences. Remove this line."
                ) from None
            # An unclosed line is only noticed on the next.
            where = f"column {error.colno}" if error.lineno == self.line else f"line {error.lineno}"
            raise UserError(
                f"{place}: not valid JSON ({error.msg} at {where}). Check the quotes, commas and brackets."
            ) from None
        except RecursionError:
            raise UserError(f"{place}: it is {limits.TOO_DEEP}. Flatten it.") from None
        except ValueError as error:
            raise UserError(f"{place}: {error}.") from None
        if self.at - start > limits.LINE_CHARS:
            raise UserError(f"{place}: the task is {limits.TOO_LONG}. Let `reset` load its data.")
        return place, value

    def _next(self) -> str:
        space = SPACE.match(self.text, self.at)
        self.at = space.end() if space else self.at
        return self.text[self.at : self.at + 1]

    def _takes(self, mark: str) -> bool:
        is_next = self._next() == mark
        self.at += is_next
        return is_next

    def _place(self) -> str:
        self.line, self.counted = self.line + self.text.count("\n", self.counted, self.at), self.at
        return f"{self.path}:{self.line}"


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise ValueError(f"`{name}` is given twice. Keep one")
    return fields


def _no_constant(name: str) -> None:
    raise ValueError(f"JSON has no `{name}`. Write a number, or null for a value that is missing")


def _table(path: Path, text: str, goal: str) -> Rows:
    csv.field_size_limit(limits.LINE_CHARS)
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _header(path, lines, goal)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"{path}:{start + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(
                f'{place}: cannot read this row ({error}). Inside a quoted cell, write each " as "".'
            ) from None
        if any(cells[len(header) :]):
            raise UserError(
                f"{place}: {len(cells)} cells under {len(header)} columns. Put quotes around a cell that "
                f"holds {delimiter!r}."
            )
        row = {name: Cell(cell) for name, cell in zip(header, cells, strict=False) if name and cell}
        if any(name != cell for name, cell in row.items()):  # Not blank, and not the header again.
            yield place, row


def _header(path: Path, lines: list[str], goal: str) -> tuple[int, str, list[str]]:
    """Return the line, delimiter and names of the widest early row that names the goal's column."""
    readings = [
        (number, mark, [cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=mark), [])])
        for number, line in islice(enumerate(lines), TITLE_ROWS)
        for mark in DELIMITERS
    ]
    readings = [(number, mark, [cell.strip('"') for cell in cells]) for number, mark, cells in readings]
    headers = [reading for reading in readings if folded(goal) in map(folded, reading[2])]
    if not headers:
        first = shorten(one_line(next((line for line in lines if line.strip()), "")), 120)
        raise UserError(
            f"{path}: no column is called `{goal}`; the file begins `{first}`. Add a header row, or name "
            "the column in the config, as `columns: {goal: NAME}`."
        )
    number, mark, names = max(headers, key=lambda reading: len(reading[2]))
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{path}:{number + 1}: two columns are called `{twice[0]}`. Rename or remove one.")
    # A lone column has no delimiter, so its commas are text.
    return number, mark if len(names) > 1 else "\x1f", names


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist(maps_as_pydicts="strict")
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise UserError(f"{path}: cannot be read as Parquet ({describe(error)}). Write it again.") from None
    return _numbered(str(path), rows)


def _dataset(source: str) -> Rows:
    import datasets

    name, _, part = source.partition("#")
    subset, _, split = part.rpartition("/")
    is_saved = any(Path(name, file).exists() for file in ("dataset_dict.json", "state.json"))
    try:
        dataset = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, subset or None)
    except Exception as error:
        raise UserError(
            f"{source}: not a file, and `datasets` cannot load it ({shorten(describe(error), 300)}). "
            "Check the path or the name."
        ) from None
    splits = dataset if isinstance(dataset, dict) else {split: dataset}
    if (split := split or (next(iter(splits)) if len(splits) == 1 else "")) not in splits:
        raise UserError(
            f"{source}: its splits are {', '.join(splits)}. Name one, as {name}#{next(iter(splits))}."
        )
    return _numbered(source, splits[split].to_list())


def _numbered(source: str, rows: Iterable[Any]) -> Rows:
    return ((f"{source}, row {number}", _unfilled(row)) for number, row in enumerate(rows, 1))


def _unfilled(value: Any) -> Any:
    """Drop null fields, since Arrow gives every row the fields of all rows, as nulls."""
    if isinstance(value, dict):
        return {name: _unfilled(item) for name, item in value.items() if item is not None}
    return [_unfilled(item) for item in value] if isinstance(value, list) else value
