"""What a set of graded episodes adds up to."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean
from typing import Any

from misstep.core.episode import Episode, Stop

Z = NormalDist().inv_cdf(0.975)


def share(hits: Iterable[object]) -> float | None:
    """None when there is nothing to count, which is not the same as 0."""
    values = [bool(hit) for hit in hits]
    return fmean(values) if values else None


def wilson(hits: int, n: int) -> list[float]:
    centre, spread = hits + Z * Z / 2, Z * math.sqrt(hits * (n - hits) / n + Z * Z / 4) if n else 0
    return (
        [max(0.0, (centre - spread) / (n + Z * Z)), min(1.0, (centre + spread) / (n + Z * Z))]
        if n
        else [0, 1]
    )


def measure(episodes: Sequence[Episode]) -> dict[str, Any]:
    kept = [episode for episode in episodes if not episode.excluded]
    reviews = [(e, a, said) for e in kept for a in e.attempts if (said := e.reflection_on(a))]
    silent = [said for e, a, said in reviews if not a.success and all(step.ok for step in e.steps_of(a))]
    claims = [e for e in kept if e.stop is Stop.FINISHED]
    by_tag = {
        tag: [e.success for e in kept if tag in e.task.tags]
        for tag in sorted({tag for e in kept for tag in e.task.tags})
    }
    return {
        "success": share(e.success for e in kept),
        "n": len(kept),
        "ci95": wilson(sum(bool(e.success) for e in kept), len(kept)),
        "first_attempt": share(e.attempts and e.attempts[0].success for e in kept),
        "false_success": share(not e.success for e in claims) or 0.0,
        "claims": len(claims),
        "silent_mistakes": len(silent),
        "silent_mistakes_caught": share(said.verdict == "failed" for said in silent),
        "solved_recall": share(said.is_solved for _, a, said in reviews if a.success),
        "tokens_per_task": sum(e.cost.prompt_tokens + e.cost.completion_tokens for e in kept)
        / max(1, len(kept)),
        "stops": dict(Counter(str(e.stop) for e in kept)),
        "excluded": len(episodes) - len(kept),
        "by_tag": {tag: {"success": share(results), "n": len(results)} for tag, results in by_tag.items()},
    }


def paired(after: Sequence[Episode], before: Sequence[Episode]) -> dict[str, Any]:
    """The gain in success on the same tasks, with Agresti and Min's interval for paired proportions."""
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


def mean_rewards(episodes: Sequence[Episode]) -> dict[str, float]:
    """By `role/name`, over every scored attempt."""
    scores: dict[str, list[float]] = {}
    for attempt in (a for episode in episodes if not episode.excluded for a in episode.attempts):
        for role, parts in attempt.rewards.items():
            for name, part in parts.items():
                scores.setdefault(f"{role}/{name}", []).append(part.score)
    return {name: fmean(values) for name, values in scores.items()}
