"""Shares of tasks, and their 95% intervals."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean
from typing import Any

from misstep.types.episode import Episode

Z = NormalDist().inv_cdf(0.975)


def share(hits: Iterable[object]) -> float | None:
    """Return the share of true values, or None if there is nothing to count, which differs from 0."""
    values = [bool(hit) for hit in hits]
    return fmean(values) if values else None


def wilson(hits: float, n: float) -> list[float]:
    if not n:
        return [0, 1]
    centre, spread = hits + Z * Z / 2, Z * math.sqrt(max(0.0, hits * (n - hits)) / n + Z * Z / 4)
    return [max(0.0, (centre - spread) / (n + Z * Z)), min(1.0, (centre + spread) / (n + Z * Z))]


def rate(hits: Sequence[object], clusters: Sequence[object] = ()) -> dict[str, Any]:
    """Return a share with its interval. Outcomes in one of the `clusters` are not taken as independent."""
    values = [float(bool(hit)) for hit in hits]
    effect = _design_effect(values, clusters)
    return {"success": share(hits), "n": len(hits), "ci95": wilson(sum(values) / effect, len(hits) / effect)}


def paired(after: Sequence[Episode], before: Sequence[Episode]) -> dict[str, Any]:
    """Return the gain in success on the same tasks, with Agresti and Min's paired interval."""
    pairs = [(a, b) for a, b in zip(after, before, strict=True) if a.is_measured and b.is_measured]
    changes = [float(bool(a.success)) - bool(b.success) for a, b in pairs]
    gained, lost = changes.count(1), changes.count(-1)
    effect = _design_effect(changes, conversations([a for a, _ in pairs]))
    n, gain, moved = len(pairs) / effect + 2, (gained - lost) / effect, (gained + lost) / effect
    centre, spread = gain / n, Z * math.sqrt(moved + 1 - gain**2 / n) / n
    return {
        "difference": (gained - lost) / max(1, len(pairs)),
        "ci95": [max(-1.0, centre - spread), min(1.0, centre + spread)],
        "n": len(pairs),
        "gained": gained,
        "lost": lost,
        "excluded": len(after) - len(pairs),
    }


def conversations(episodes: Sequence[Episode]) -> list[object]:
    """Name the conversation that each episode's task is a turn of. A later turn's id ends in `#N`."""
    tasks = [episode.task for episode in episodes]
    later = {task.id.rpartition("#")[0] for task in tasks if task.history}
    names = (task.id if task.id in later else task.id.rpartition("#")[0] for task in tasks)
    return [name if name in later else place for place, name in enumerate(names)]


def _design_effect(values: Sequence[float], clusters: Sequence[object]) -> float:
    """Return how many values are worth one independent one: the ratio of clustered to plain variance."""
    if len(set(clusters)) in (0, len(values)):
        return 1.0
    mean, totals = fmean(values), defaultdict[object, float](float)
    for value, cluster in zip(values, clusters, strict=True):
        totals[cluster] += value - mean
    plain = sum((value - mean) ** 2 for value in values)
    return (
        max(1.0, sum(total**2 for total in totals.values()) / plain) if plain else len(values) / len(totals)
    )
