"""Shares of tasks, and their 95% intervals."""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean
from typing import Any

from misstep.types.episode import Episode

Z = NormalDist().inv_cdf(0.975)


def share(hits: Iterable[object]) -> float | None:
    """Return the share of true values, or None if there is nothing to count, which differs from 0."""
    values = [bool(hit) for hit in hits]
    return fmean(values) if values else None


def wilson(hits: int, n: int) -> list[float]:
    centre, spread = hits + Z * Z / 2, Z * math.sqrt(hits * (n - hits) / n + Z * Z / 4) if n else 0
    return (
        [max(0.0, (centre - spread) / (n + Z * Z)), min(1.0, (centre + spread) / (n + Z * Z))]
        if n
        else [0, 1]
    )


def rate(hits: Sequence[object]) -> dict[str, Any]:
    return {"success": share(hits), "n": len(hits), "ci95": wilson(sum(map(bool, hits)), len(hits))}


def paired(after: Sequence[Episode], before: Sequence[Episode]) -> dict[str, Any]:
    """Return the gain in success on the same tasks, with Agresti and Min's paired interval."""
    pairs = [
        (a.success, b.success) for a, b in zip(after, before, strict=True) if not (a.excluded or b.excluded)
    ]
    gained, lost = pairs.count((True, False)), pairs.count((False, True))
    n = len(pairs) + 2
    centre = (gained - lost) / n
    spread = Z * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / n) / n
    return {
        "difference": (gained - lost) / max(1, len(pairs)),
        "ci95": [max(-1.0, centre - spread), min(1.0, centre + spread)],
        "n": len(pairs),
        "gained": gained,
        "lost": lost,
    }
