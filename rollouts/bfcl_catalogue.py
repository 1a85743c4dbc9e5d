"""BFCL's single-turn tasks, with each task's functions lost among others of BFCL's own."""

from functools import cache
from typing import Any

from bfcl import Functions
from bfcl_data import entries, fraction

SOURCES = ("simple_python", "multiple", "live_simple", "live_multiple")


class Catalogue500(Functions):
    size = 500

    def reset(self, functions: list[dict[str, Any]], expected: list[dict[str, Any]] | None = None) -> None:
        """The others are not screened, so some do the same job under another name. Calling one is wrong."""
        own = {function["name"] for function in functions}
        others = [function for function in _pool() if function["name"] not in own]
        super().reset(sorted([*functions, *others][: self.size], key=lambda function: function["name"]))


class Catalogue100(Catalogue500):
    size = 100


class Catalogue10(Catalogue500):
    size = 10


@cache
def _pool() -> list[dict[str, Any]]:
    named = {f["name"]: f for category in SOURCES for entry in entries(category) for f in entry["function"]}
    return [named[name] for name in sorted(named, key=fraction)]
