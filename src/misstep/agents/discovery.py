"""Choosing the few tools of a large catalogue that a planner is shown."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from misstep.core.extras import require
from misstep.types.tools import Tool

NAME_WEIGHT = 2
"""A tool's name counts this many times beside its descriptions."""
WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+")
"""This splits snake_case and camelCase, and skips numbers, which are values and say nothing of a tool."""


@dataclass(frozen=True)
class Shelf:
    tools: Mapping[str, Tool]
    size: int | None
    wanted: tuple[str, ...]
    """These texts make up the search query."""
    kept: frozenset[str] = field(default_factory=frozenset)
    """These tools are shown whatever their rank."""

    def shown(self) -> list[Tool]:
        """Return the tools to show: the best match first, or all in their own order if there is room."""
        if not self.size or len(self.tools) <= self.size:
            return list(self.tools.values())
        order = ranked(self.tools, " ".join(self.wanted))
        others = [name for name in order if name not in self.kept][: max(0, self.size - len(self.kept))]
        return [self.tools[name] for name in order if name in self.kept or name in others]

    def keeping(self, names: Iterable[str]) -> "Shelf":
        return replace(self, kept=self.kept | (set(names) & self.tools.keys()))

    def widened(self, clue: str) -> "Shelf":
        return replace(self, size=self.size and 2 * self.size, wanted=(*self.wanted, clue))


def ranked(tools: Mapping[str, Tool], query: str) -> list[str]:
    """Rank every tool's name by BM25."""
    require("search")
    index = _index(tuple(map(_text, tools.values())))
    known = [word for word in dict.fromkeys(_words(query)) if index and word in index.vocab_dict]
    scores = index.get_scores(known) if known else [0] * len(tools)
    return [name for name, _ in sorted(zip(tools, scores, strict=True), key=lambda pair: -pair[1])]


def _text(tool: Tool) -> str:
    arguments = (
        f"{name} {schema.get('description', '')} {schema.get('enum', '')}"
        for name, schema in tool.properties.items()
        if isinstance(schema, dict)
    )
    return " ".join([*[tool.name] * NAME_WEIGHT, tool.description, *arguments])


@lru_cache(maxsize=8)
def _index(texts: tuple[str, ...]) -> Any:
    import bm25s  # It loads NumPy, which a small catalogue never needs.

    documents = [_words(text) for text in texts]
    if not any(documents):
        return None
    index = bm25s.BM25()
    index.index(documents, show_progress=False)
    return index


@lru_cache(maxsize=4096)
def _words(text: str) -> list[str]:
    import Stemmer
    from bm25s.stopwords import STOPWORDS_EN_PLUS

    words = (word.casefold() for word in WORD.findall(text))
    return Stemmer.Stemmer("english").stemWords([word for word in words if word not in STOPWORDS_EN_PLUS])
