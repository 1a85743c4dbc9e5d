"""What a set of graded episodes adds up to."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from misstep.rollouts.rates import conversations, rate, share
from misstep.rollouts.review_metrics import measure_reviews, reviews_in
from misstep.types.episode import LARGE, Episode, Stop
from misstep.types.messages import Status


def measure(episodes: Sequence[Episode]) -> dict[str, Any]:
    kept = [episode for episode in episodes if episode.is_measured]
    claims = [episode for episode in kept if episode.stop is Stop.FINISHED]
    by_tag = {
        tag: [e.success for e in kept if tag in e.task.tags]
        for tag in sorted({tag for e in kept for tag in e.task.tags})
    }
    return {
        **rate([episode.success for episode in kept], conversations(kept)),
        "score": fmean(episode.score or 0.0 for episode in kept) if kept else None,
        **_by_attempt(kept),
        "false_success": share(not e.success for e in claims) or 0.0,
        "claims": len(claims),
        "wrong_change_rate": share(e.changed and not e.success for e in kept if e.changed is not None),
        "held_rate": share(any(step.status is Status.HELD for step in e.steps) for e in kept),
        **measure_reviews(reviews_in(kept)),
        **_costs(kept),
        "stops": dict(Counter(str(e.stop) for e in kept)),
        "excluded": len(episodes) - len(kept),
        "checker_errors": sum(bool(episode.grading_error) for episode in kept),
        "by_tag": {tag: {"success": share(results), "n": len(results)} for tag, results in by_tag.items()},
    }


def _by_attempt(episodes: list[Episode]) -> dict[str, Any]:
    def after(episode: Episode, count: int) -> bool:
        """Return whether the episode would have succeeded with at most `count` attempts."""
        return bool(
            episode.success if count >= len(episode.attempts) else episode.attempts[count - 1].success
        )

    most = max((len(episode.attempts) for episode in episodes), default=0)
    first = [bool(episode.attempts and episode.attempts[0].success) for episode in episodes]
    ends = [(was, bool(episode.success)) for was, episode in zip(first, episodes, strict=True)]
    return {
        "first_attempt": share(first),
        "success_within": [share(after(e, count) for e in episodes) for count in range(1, most + 1)],
        "first_revision_gain": fmean(after(e, 2) for e in episodes) - fmean(first) if episodes else None,
        "rescued": ends.count((False, True)),
        "rescue_rate": share(now for was, now in ends if not was),
        "harmed": ends.count((True, False)),
        "harm_rate": share(not now for was, now in ends if was),
    }


def _costs(episodes: list[Episode]) -> dict[str, float | None]:
    """Return the costs per task and per solved task, counting what was spent on failures too."""
    solved = sum(bool(episode.success) for episode in episodes)
    spent = {
        "tokens": sum(e.cost.tokens for e in episodes),
        "model_calls": sum(e.cost.model_calls for e in episodes),
        "tool_calls": sum(e.cost.tool_calls for e in episodes),
    }
    each = {f"{name}_per_solved": total / solved if solved else None for name, total in spent.items()}
    totals = {
        "tokens": spent["tokens"],
        "prompt_tokens": sum(e.cost.prompt_tokens for e in episodes),
        "model_calls": spent["model_calls"],
        "large_calls": sum(map(large_calls, episodes)),
        "cost": sum(e.cost.money for e in episodes),
    }
    return {f"{name}_per_task": total / max(1, len(episodes)) for name, total in totals.items()} | each


def large_calls(episode: Episode) -> int:
    return sum(turn.role in LARGE.values() for turn in [*episode.turns, *episode.asides])


def mean_rewards(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return each reward's mean over every scored attempt, keyed by `role/name`."""
    scores: dict[str, list[float]] = {}
    for attempt in (a for episode in episodes if not episode.excluded for a in episode.attempts):
        for role, parts in attempt.rewards.items():
            for name, part in parts.items():
                scores.setdefault(f"{role}/{name}", []).append(part.score)
    return {name: fmean(values) for name, values in scores.items()}
