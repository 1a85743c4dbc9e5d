"""Episodes as the report shows them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from misstep.core.values import shorten
from misstep.render.log import log_line
from misstep.rewards.builtin import step_scores
from misstep.types.episode import Attempt, Episode

TEXT_CHARS = 600


def failures(episodes: Sequence[Episode]) -> list[tuple[str, str, int, int]]:
    """Count failed attempts, and those that ended solved, by true cause and tool, commonest first."""
    ends: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for episode in (episode for episode in episodes if not episode.excluded):
        for attempt in (attempt for attempt in episode.attempts if not attempt.success):
            ends[_blame(episode, attempt)].append(bool(episode.success))
    return sorted(((*key, len(solved), sum(solved)) for key, solved in ends.items()), key=lambda row: -row[2])


def shown(episode: Episode) -> dict[str, Any]:
    blamed = [_blame(episode, attempt) for attempt in episode.attempts if not attempt.success]
    return {
        "goal": shorten(episode.task.goal, TEXT_CHARS),
        "result": _result(episode),
        "stop": f"{episode.stop}: {why}" if (why := episode.excluded or episode.reason) else episode.stop,
        "tag": episode.task.tags,
        "cause": sorted({cause for cause, _ in blamed}),
        "tool": sorted({tool for _, tool in blamed}),
        "attempts": [_attempt(episode, attempt) for attempt in episode.attempts],
    }


def _result(episode: Episode) -> str:
    if episode.excluded or not episode.attempts:
        return "left out"
    if episode.success is None:
        return "not known"
    was, now = bool(episode.attempts[0].success), bool(episode.success)
    return {(True, True): "solved", (False, True): "rescued", (True, False): "harmed"}.get(
        (was, now), "failed"
    )


def _blame(episode: Episode, attempt: Attempt) -> tuple[str, str]:
    truth = attempt.truth
    if not truth and (failed := next((s for s in episode.steps_of(attempt) if not s.ok), None)):
        return failed.status, shorten(failed.tool, 40) or "none"
    step = next((step for step in episode.steps if truth and step.number == truth.step), None)
    cause = f"fault: {step.fault}" if step and step.fault else truth.cause if truth else None
    return cause or "not known", shorten(step.tool, 40) if step and step.tool else "none"


def _attempt(episode: Episode, attempt: Attempt) -> dict[str, Any]:
    steps, reflection = episode.steps_of(attempt), episode.reflection_on(attempt)
    return {
        "success": attempt.success,
        "steps": [
            {
                "number": step.number,
                "tool": step.tool,
                "uses": step.uses,
                "line": shorten(log_line(step, 200), TEXT_CHARS),
                "outcome": step.outcome,
                "why": shorten(step.explanation, 200),
                "score": score,
                "credit": step.credit,
            }
            for step, score in zip(steps, step_scores(episode, attempt), strict=False)
        ],
        "said": shorten(str(reflection), TEXT_CHARS) if reflection else None,
        "truth": shorten(str(attempt.truth), TEXT_CHARS) if attempt.truth else None,
        "changed": _changes(episode, attempt) if attempt.index else {},
    }


def _changes(episode: Episode, attempt: Attempt) -> dict[str, list[str]]:
    before = episode.attempts[attempt.index - 1]
    tried = {step.action for step in episode.steps if step.attempt < attempt.index}
    steps, now, was = episode.steps_of(attempt), attempt.milestones, before.milestones
    changes = {
        "new calls": [shorten(step.call, 80) for step in steps if step.action not in tried],
        "calls made again": [shorten(step.call, 80) for step in steps if step.action in tried],
        "now met": [name for name, met in now.items() if met and not was.get(name)],
        "now broken": [name for name, met in now.items() if not met and was.get(name)],
    }
    return {name: change for name, change in changes.items() if change}
