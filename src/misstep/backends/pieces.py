"""Splitting a batch into pieces that fit in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from misstep.backends.tree import Tree


@dataclass(frozen=True)
class Fork:
    """A fork's stem is computed once, and held while each of the branches below it is computed."""

    stem: list[int]
    branches: list["Fork | list[int]"]
    """A list is a piece: the indices of the sequences that are computed in one pass."""


def split_by_size(sequences: Sequence[list[int]], budget: int) -> list[list[int]]:
    """Group the sequences' indices into trees that hold at most `budget` tokens, or one sequence."""
    batches: list[list[int]] = []
    tree = Tree()
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i]):
        sequence = sequences[index]
        if not batches or len(tree) + len(sequence) - tree.known(sequence) > budget:
            batches.append([])
            tree = Tree()
        tree.add(sequence)
        batches[-1].append(index)
    return batches


def into_paths(sequences: Sequence[list[int]]) -> list[list[int]]:
    """Group the indices in sorted order. In a group each sequence begins the next, as turns do."""
    paths: list[list[int]] = []
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i]):
        if not paths or sequences[index][: len(before := sequences[paths[-1][-1]])] != before:
            paths.append([])
        paths[-1].append(index)
    return paths


def split_at_forks(sequences: Sequence[list[int]], budget: int) -> Fork:
    """Split so that no token is in two places. Below its stems, a piece has `budget` tokens or one path."""

    def split(paths: list[list[int]], start: int) -> Fork:
        first, last = sequences[paths[0][-1]], sequences[paths[-1][-1]]
        end = shared_length(first, last) if len(paths) > 1 else start
        branches: list[Fork | list[int]] = []
        piece: list[int] = []
        room = 0
        for _, members in groupby(paths, key=lambda path: sequences[path[-1]][end]):
            group = list(members)
            size = distinct_tokens([sequences[path[-1]][end:] for path in group])
            if size > budget and len(group) > 1:
                branches.append(split(group, end))
                continue
            if size > room:
                piece, room = [], budget
                branches.append(piece)
            piece += [index for path in group for index in path]
            room -= size
        return Fork(first[start:end], branches)

    return split(into_paths(sequences), 0)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the leading tokens that two sequences have in common."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def distinct_tokens(ordered: list[list[int]]) -> int:
    """Count the nodes in the tree of these sorted sequences."""
    return sum(map(len, ordered)) - sum(shared_length(*pair) for pair in pairwise(ordered))
