"""Moving a group's advantages onto the tokens at which its samples part ways.

A wrong line is mostly right tokens: brackets, references, quoted values. Pushing them all down is noise, and
training on them is most of a step's cost. Only where samples with one prefix chose differently is there a
choice to learn from.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from misstep.algorithms.advantages import TurnAdvantages
from misstep.core.keys import digest


def at_forks(group: Sequence[TurnAdvantages]) -> list[TurnAdvantages]:
    """Return advantages that are zero except at forks, where samples that share a prefix first differ.

    A choice is worth the best advantage that it led to, less the mean worth of the choices at its fork.
    Each fork is scaled to its regret, the best worth less that mean. A right choice that one sample in many
    made then counts in full, where the plain gradient would all but ignore it.
    """
    advantages = [[0.0] * len(member.advantages) for member in group]
    starts: dict[str, list[int]] = defaultdict(list)
    for member, sample in enumerate(group):  # Later turns of attempts meet only if all before was alike.
        starts[digest(sample.turn.prompt) if sample.turn.continues else ""].append(member)
    together = [(0, members) for members in starts.values()]
    while together:
        position, members = together.pop()
        choices: dict[int, list[int]] = defaultdict(list)
        for member in members:
            if position < len(advantages[member]):
                choices[group[member].turn.ids[position]].append(member)
        together += [(position + 1, same) for same in choices.values() if len(same) > 1]
        worth = {
            member: max(group[other].advantages[position] for other in same)
            for same in choices.values()
            for member in same
        }
        if len(choices) < 2 or (regret := max(worth.values()) - (mean := fmean(worth.values()))) < 1e-9:
            continue
        scale = regret / sum(max(0.0, value - mean) for value in worth.values())
        for member, value in worth.items():
            advantages[member][position] = scale * (value - mean)
    return [TurnAdvantages(member.turn, values) for member, values in zip(group, advantages, strict=True)]
