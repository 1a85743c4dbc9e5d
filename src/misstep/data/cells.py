"""Giving types to values that were written as text: a table's cells, and YAML numbers such as `1.10`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from misstep.core.errors import UserError
from misstep.core.values import as_json
from misstep.core.yaml import Padded
from misstep.data.literals import literal

DECIMAL = re.compile(r"-?(?:0|[1-9]\d*)\.(\d+)")
SCALARS = (str, int, float, bool)
ADAPTERS: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in SCALARS}
Setup = tuple[str, dict[str, Any]]
"""This is a task's place and its `setup`."""


class Cell(str):
    """A cell is text from a format that has no other type."""


def type_columns(setups: Sequence[Setup], hints: Mapping[str, Any]) -> None:
    """Give each column of cells one type: that of `reset`'s hint, or else the one that fits all of them."""
    for name in dict.fromkeys(name for _, setup in setups for name in setup):
        cells = [(place, setup) for place, setup in setups if isinstance(setup.get(name), Cell | Padded)]
        texts = [setup[name] for _, setup in cells]
        if kind := _scalar_in(hints.get(name)):
            values = [_converted(place, name, setup[name], kind) for place, setup in cells]
        else:
            values = texts if any(isinstance(text, Padded) for text in texts) else _inferred(texts)
        for (_, setup), value in zip(cells, values, strict=True):
            setup[name] = value


def refuse_padded(value: Any) -> None:
    """Refuse a YAML number that would lose a digit, where nothing says whether it is one."""
    if isinstance(value, Padded):
        raise UserError(
            f"{value.place}: `{value}` may be text, or the number {float(value)}. Put quotes around it, "
            f"or write {float(value)}."
        )
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        refuse_padded(item)


def typed(value: Any) -> Any:
    """Give a lone cell its type. A number must be written as JSON would, so `007` and `1.50` stay text."""
    if not isinstance(value, Cell):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    parsed = literal(value)
    is_number = isinstance(parsed, int | float) and as_json(parsed) == value
    return parsed if is_number or isinstance(parsed, list | dict) else str(value)


def _inferred(cells: Sequence[Cell]) -> list[Any]:
    values = [typed(cell) for cell in cells]
    kinds = {type(value) for value in values}
    if len(kinds) == 1 or kinds <= {list, dict}:
        return values
    decimals = [DECIMAL.fullmatch(cell) for cell in cells]
    # 20.50 beside 19.99 is a price with its padding. 1.10 beside 1.9 is a version.
    is_aligned = len({len(decimal[1]) for decimal in decimals if decimal}) == 1
    are_numbers = (
        type(value) in (int, float) or (decimal and is_aligned)
        for value, decimal in zip(values, decimals, strict=True)
    )
    return [*map(float if all(are_numbers) else str, cells)]


def _scalar_in(hint: Any) -> type | None:
    options = [hint] if hint in SCALARS else [kind for kind in get_args(hint) if kind is not type(None)]
    is_optional = hint in SCALARS or type(None) in get_args(hint)
    return options[0] if is_optional and len(options) == 1 and options[0] in SCALARS else None


def _converted(place: str, name: str, text: str, kind: type) -> Any:
    try:
        return ADAPTERS[kind].validate_python(str(text))
    except ValidationError:
        raise UserError(
            f"{place}: `{name}` is `{text}`, but `reset` takes it as {kind.__name__}. Change one of them."
        ) from None
