"""A batch of token sequences as a prefix tree, in which each distinct token stands once."""

import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

ROOT = -1


class Tree:
    """Nodes are numbered as they are added. Sequences added in sorted order give depth-first numbers."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._run_starts: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._last_paths: dict[tuple[int, int], dict[int, NDArray[np.int64]]] = {}
        """A decoding step's nodes are the children of the step before, so their paths are nearly known."""

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Iterable[int], parent: int = ROOT) -> list[int]:
        """Add `tokens` below `parent`, and return their nodes. Each negative parent roots its own tree."""
        nodes = []
        for token in tokens:
            node = self._children.setdefault((parent, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.parents.append(parent)
                self.depths.append(0 if parent < 0 else self.depths[parent] + 1)
                self._run_starts.append(self._run_starts[parent] if 0 <= parent == node - 1 else node)
            nodes.append(parent := node)
        return nodes

    def known(self, tokens: Sequence[int], parent: int = ROOT) -> int:
        """Count the leading tokens that are in the tree already."""
        for count, token in enumerate(tokens):
            if (parent, token) not in self._children:
                return count
            parent = self._children[parent, token]
        return len(tokens)

    def paths(self, nodes: Sequence[int], window: int = 0, held: int = 0) -> NDArray[np.int64]:
        """Return a row for each node, with itself and each ancestor in its depth's column, and -1 elsewhere.

        A `window` keeps only that many, and the columns wrap round. `held` more nodes come before the roots.
        """
        depths = [held + self.depths[node] for node in nodes]
        width = min(window or sys.maxsize, max(depths) + 1)
        paths = np.full((len(nodes), width), -1, dtype=np.int64)
        earlier = self._last_paths.get((window, held), {})
        rows: dict[int, NDArray[np.int64]] = {}
        for path, node, depth in zip(paths, nodes, depths, strict=True):
            if (above := rows.get(self.parents[node], earlier.get(self.parents[node]))) is not None:
                path[: len(above)] = above[:width]
                path[depth % width] = held + node
            else:
                runs = [held + np.arange(run.start, run.stop) for run in self.runs(node)]
                line = np.concatenate([np.arange(held), *reversed(runs)])[-width:]
                path[np.arange(depth + 1 - len(line), depth + 1) % width] = line
            rows[node] = path
        self._last_paths[window, held] = rows
        return paths

    def runs(self, node: int) -> Iterator[range]:
        """Yield the node's path, from the node to the root, as runs of consecutive numbers."""
        while node >= 0:
            start = self._run_starts[node]
            yield range(start, node + 1)
            node = self.parents[start]

    def renumbered(self, order: Sequence[int]) -> "Tree":
        """Return a tree of just these nodes, numbered in this order. Each must come after its parent."""
        tree, numbers = Tree(), {node: number for number, node in enumerate(order)}
        for node in order:
            tree.add((self.tokens[node],), numbers.get(self.parents[node], self.parents[node]))
        return tree
