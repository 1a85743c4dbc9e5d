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
    """Return the gain in success on the same tasks and, if the checker gives partial credit, in `score`."""
    pairs = [(a, b) for a, b in zip(after, before, strict=True) if a.is_measured and b.is_measured]
    clusters = conversations([a for a, _ in pairs])
    changes = [float(bool(a.success)) - bool(b.success) for a, b in pairs]
    found = _gain(changes, clusters) | {
        "n": len(pairs),
        "gained": changes.count(1),
        "lost": changes.count(-1),
        "excluded": len(after) - len(pairs),
    }
    if any(0 < (episode.score or 0) < 1 for pair in pairs for episode in pair):
        found["score"] = _gain([(a.score or 0) - (b.score or 0) for a, b in pairs], clusters)
    return found


def conversations(episodes: Sequence[Episode]) -> list[object]:
    """Name the conversation that each episode's task is a turn of. A later turn's id ends in `#N`."""
    tasks = [episode.task for episode in episodes]
    later = {task.id.rpartition("#")[0] for task in tasks if task.history}
    names = (task.id if task.id in later else task.id.rpartition("#")[0] for task in tasks)
    return [name if name in later else place for place, name in enumerate(names)]


def _gain(changes: Sequence[float], clusters: Sequence[object]) -> dict[str, Any]:
    """Return the mean of changes from -1 to 1, with Agresti and Min's paired interval."""
    effect = _design_effect(changes, clusters)
    n, gain, moved = len(changes) / effect + 2, sum(changes) / effect, sum(c * c for c in changes) / effect
    centre, spread = gain / n, Z * math.sqrt(moved + 1 - gain**2 / n) / n
    return {
        "difference": sum(changes) / max(1, len(changes)),
        "ci95": [max(-1.0, centre - spread), min(1.0, centre + spread)],
    }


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
