"""WorkBench's own LangChain tools as an environment, with separate tables for each episode."""

from functools import cache
from types import FunctionType
from typing import Any

from workbench_source import makers_module

import misstep

TABLES = {
    "email": "EMAILS",
    "calendar": "CALENDAR_EVENTS",
    "analytics": "PLOTS_DATA",
    "project_management": "PROJECT_TASKS",
    "customer_relationship_manager": "CRM_DATA",
}
"""For each toolkit, in the makers' order, the global that its writes change."""
DIRECTORY = "company_directory"
Rows = list[tuple[int, dict[str, Any]]]


class Office:
    """The makers' functions keep their state in globals, so each instance runs them over its own globals."""

    def reset(self, gold: list[list[Any]] | None = None) -> None:
        """Start from the makers' data. Only the checker reads `gold`."""
        self._open({name: vars(makers_module(f"src.tools.{name}")) for name in (*TABLES, DIRECTORY)})
        self._rows = {toolkit: _first_rows(toolkit) for toolkit in TABLES}

    @property
    def tables(self) -> dict[str, Rows]:
        """Each toolkit's rows are listed in order, with their index labels. Do not change them."""
        for toolkit in TABLES.keys() - self._rows.keys():
            self._rows[toolkit] = _rows_of(self._globals[toolkit][TABLES[toolkit]])
        return self._rows

    def snapshot(self) -> dict[str, Any]:
        """Return the rows that are new or changed, and the ids of those that are gone."""
        changes = {}
        for toolkit, rows in sorted(self.tables.items()):
            if rows is _first_rows(toolkit):
                continue
            first = _first_by_id(toolkit)
            written = [row for _, row in rows if first.get(_id(row)) != row]
            deleted = sorted(first.keys() - {_id(row) for _, row in rows})
            if written or deleted:
                changes[toolkit] = {"written": written, "deleted": deleted}
        return changes

    def __deepcopy__(self, memo: dict[int, Any]) -> "Office":
        twin = Office()
        twin._open(self._globals)
        twin._rows = dict(self._rows)
        return twin

    def _open(self, modules: dict[str, dict[str, Any]]) -> None:
        self._globals = {
            toolkit: {key: value.copy() if hasattr(value, "iloc") else value for key, value in names.items()}
            for toolkit, names in modules.items()
        }
        for name, (tool, writes) in makers_tools().items():
            toolkit, _, attribute = name.partition(".")
            names = self._globals[toolkit]
            function = FunctionType(tool.func.__code__, names, argdefs=tool.func.__defaults__)
            copied = tool.model_copy(
                update={"func": self._watched(toolkit, function) if writes else function}
            )
            # It replaces the global too, since forwarding an email calls the tool that sends one.
            names[attribute] = vars(self)[name] = misstep.tool(read_only=not writes)(copied)

    def _watched(self, toolkit: str, function: Any) -> Any:
        def write(*values: Any, **arguments: Any) -> Any:
            try:
                return function(*values, **arguments)
            finally:
                self._rows.pop(toolkit, None)

        return write


@cache
def makers_tools() -> dict[str, tuple[Any, bool]]:
    """Return each tool by name, in the order that the makers offer them, and whether it writes."""
    toolkits = makers_module("src.tools.toolkits")
    writes = {tool.name for tool in toolkits.tools_with_side_effects}
    tools = (tool for name in (*TABLES, DIRECTORY) for tool in getattr(toolkits, f"{name}_toolkit"))
    return {tool.name: (tool, tool.name in writes) for tool in tools}


@cache
def _first_rows(toolkit: str) -> Rows:
    return _rows_of(getattr(makers_module(f"src.tools.{toolkit}"), TABLES[toolkit]))


@cache
def _first_by_id(toolkit: str) -> dict[str, dict[str, Any]]:
    return {_id(row): row for _, row in _first_rows(toolkit)}


def _rows_of(frame: Any) -> Rows:
    columns, cells = list(frame.columns), frame.to_numpy(dtype=object, na_value=None).tolist()
    rows = (dict(zip(columns, row, strict=True)) for row in cells)
    return list(zip(frame.index.tolist(), rows, strict=True))


def _id(row: dict[str, Any]) -> str:
    return str(next(iter(row.values())))
