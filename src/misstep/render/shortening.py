"""Shortening a tool's result by its structure, losing as little as the limit allows.

Each measure is taken only if those before it were not enough: rows become a table, long texts are cut, the
widest columns go, and last the later rows. Fields that identify a row outlast all others.
"""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from misstep.core.values import as_json, shorten

IDENTIFIER = re.compile(r"(?i:(?:.*[\W_])?(?:ids?|uuid|guid|key|sku))|.*[a-z]I[dD]s?")
"""This matches the whole name of a field or argument that holds an id."""
LEAST_TEXT, LONGEST_WORD = 32, 200
LEAST_LIMIT = 200
"""Below this, a prompt gives up older turns and steps before more of each result."""


@dataclass(frozen=True)
class _Cut:
    text_chars: int
    items: int
    columns: frozenset[str] = frozenset()


def shorten_result(value: Any, limit: int | None) -> str:
    """Write the value as JSON on one line, in about `limit` characters at most, saying what is left out."""
    text = as_json(value)
    return text if limit is None or len(text) <= limit else _shortened(text, limit)


def result_limits(most: int | None, results: list[Any]) -> Iterator[int | None]:
    """Yield the configured limit, and then ever tighter ones for a prompt that does not fit."""
    yield most
    longest = max((len(as_json(result)) for result in results), default=0)
    limit = min(most or longest, longest)
    while (limit := limit * 3 // 4) >= LEAST_LIMIT:
        yield limit


@lru_cache(maxsize=512)
def _shortened(text: str, limit: int) -> str:
    value = json.loads(text)
    if isinstance(value, str):  # Many tools return JSON as text.
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, dict | list):
        return as_json(shorten(str(value), limit))
    widths: Counter[str] = Counter()

    def written(cut: _Cut) -> str:
        return " ".join(
            json.dumps(_shrunk(value, cut, widths), ensure_ascii=False, separators=(",", ":")).splitlines()
        )

    def largest(least: int, cut_at: Callable[[int], _Cut]) -> _Cut:
        sizes = range(least + 1, len(text))
        return cut_at(least + bisect_left(sizes, True, key=lambda size: len(written(cut_at(size))) > limit))

    if len(whole := written(cut := _Cut(len(text), len(text)))) <= limit:
        return whole
    widths.clear()
    length = len(written(cut := replace(cut, text_chars=LEAST_TEXT)))
    for column, _ in widths.most_common(LEAST_LIMIT):
        if length > limit:
            length = len(written(cut := replace(cut, columns=cut.columns | {column})))
    if length <= limit:
        return written(largest(LEAST_TEXT, lambda size: replace(cut, text_chars=size)))
    return shorten(written(largest(1, lambda size: replace(cut, items=size))), max(limit, LEAST_LIMIT))


def _shrunk(value: Any, cut: _Cut, widths: Counter[str]) -> Any:
    """Apply the cut. The characters in each column that may be left out are added to `widths`."""
    if isinstance(value, str):
        # A text with no space is an address, a path or an id, and half of one is of no use.
        room = cut.text_chars if " " in value else max(cut.text_chars, LONGEST_WORD)
        return value if len(value) <= room + 8 else f"{value[:room]}...[+{len(value) - room}]"
    if isinstance(value, dict):
        names = list(value) if len(value) <= cut.items else sorted(value, key=_is_plain)[: cut.items]
        entries = {name: _shrunk(value[name], cut, widths) for name in names}
        return entries | ({"fields left out": len(value) - len(names)} if len(names) < len(value) else {})
    if not isinstance(value, list):
        return value
    if len(value) > 1 and all(isinstance(row, dict) and row for row in value):
        columns = list(dict.fromkeys(name for row in value for name in row))
        if len(columns) * len(value) <= 2 * sum(map(len, value)):  # Or it would be mostly nulls.
            return _table(value, columns, cut, widths)
    note = [f"{len(value) - cut.items} more left out"] if len(value) > cut.items else []
    return [*(_shrunk(item, cut, widths) for item in value[: cut.items]), *note]


def _table(rows: list[dict[str, Any]], names: list[str], cut: _Cut, widths: Counter[str]) -> dict[str, Any]:
    same = [name for name in names if len({repr(row.get(name)) for row in rows}) == 1]
    varying = [name for name in names if name not in same]
    distinct = (name for name in varying if len({str(row.get(name)) for row in rows}) == len(rows))
    keys = [name for name in varying if not _is_plain(name)] or [next(distinct, "")]
    columns = [name for name in varying if name in keys or name not in cut.columns]
    inner = replace(cut, items=max(cut.items, len(names)))
    cells = [[_shrunk(row.get(name), inner, widths) for name in columns] for row in rows[: cut.items]]
    for place, name in enumerate(columns):
        if name not in keys:
            widths[name] += sum(len(str(row[place])) for row in cells)
    table = {
        "in every row": {name: _shrunk(rows[0].get(name), inner, widths) for name in same},
        "columns": columns,
        "rows": cells,
        "columns left out": [name for name in varying if name not in columns],
        "rows left out": len(rows) - len(cells),
    }
    return {name: part for name, part in table.items() if part}


def _is_plain(name: str) -> bool:
    return not IDENTIFIER.fullmatch(name)
