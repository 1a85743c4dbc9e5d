"""Solutions broken on purpose: whether the critic names the broken step, and whether the pair repairs it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, stdev
from typing import Any

from misstep.agents.spec import RolloutSpec, Run
from misstep.rollouts.breaks import Breaker
from misstep.rollouts.broken import Broken, broken_attempt
from misstep.rollouts.rates import Z, share
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import Episode
from misstep.types.plan import solution_plan
from misstep.types.task import Task

KS = (1, 3, 5)


@dataclass(frozen=True)
class Tried:
    kind: str
    named: bool | None
    """This says whether the critic named the broken step, and is None where there is no critic."""
    repaired: list[bool]
    """For each sample of a reflection and its repair, this says whether the repair worked."""


def broken_plans(runner: RolloutRunner, tasks: Sequence[Task]) -> list[Broken]:
    solved = [task for task in tasks if task.solution]
    breaker = Breaker([solution_plan(task) for task in solved])
    broken = (broken_attempt(runner, breaker, task, f"broken/{task.id}") for task in solved)
    return list(islice(filter(None, broken), runner.config.eval.broken_plans))


def try_repairs(runner: RolloutRunner, broken: Sequence[Broken], run: Run) -> list[Tried]:
    config, turns = runner.config, len(runner.roles)
    samples = config.eval.repair_samples if config.agent.max_attempts > 1 else 0
    specs = []
    for episode in (entry.episode for entry in broken):
        specs.append(RolloutSpec.after(episode, key=f"broken/{episode.task.id}", max_turns=turns))
        specs += [
            RolloutSpec.after(
                episode,
                key=f"broken/{episode.task.id}/{n}",
                temperature=config.train.temperature,
                max_turns=turns + 1,
            )
            for n in range(samples)
        ]
    episodes, tried = iter(run(specs)), []
    for entry in broken:
        greedy, *sampled = islice(episodes, 1 + samples)
        reflection = greedy.reflections[0] if greedy.reflections else None
        named = reflection.verdict == "failed" and reflection.step in entry.made.steps if reflection else None
        tried.append(Tried(entry.made.kind, named, [_is_repaired(e) for e in sampled if e.is_measured]))
    return tried


def summarise(tried: Sequence[Tried]) -> dict[str, Any]:
    def named(entries: Sequence[Tried]) -> float | None:
        return share(entry.named for entry in entries if entry.named is not None)

    by_kind = {
        kind: [entry for entry in tried if entry.kind == kind] for kind in sorted({t.kind for t in tried})
    }
    chances = {k: [_at_least_one(t.repaired, k) for t in tried if len(t.repaired) >= k] for k in KS}
    return {
        "n": len(tried),
        "step_named": named(tried),
        "repair_at": {str(k): fmean(values) for k, values in chances.items() if values},
        "by_kind": {
            kind: {"n": len(entries), "step_named": named(entries)} for kind, entries in by_kind.items()
        },
    }


def gain(after: Sequence[Tried], before: Sequence[Tried]) -> dict[str, Any] | None:
    """Return the paired difference in Repair@1, with a normal interval."""
    gaps = [
        fmean(a.repaired) - fmean(b.repaired)
        for a, b in zip(after, before, strict=True)
        if a.repaired and b.repaired
    ]
    if len(gaps) < 2:
        return None
    mean, spread = fmean(gaps), Z * stdev(gaps) / math.sqrt(len(gaps))
    return {"difference": mean, "ci95": [mean - spread, mean + spread], "n": len(gaps)}


def _is_repaired(episode: Episode) -> bool:
    return len(episode.attempts) > 1 and bool(episode.attempts[1].success)


def _at_least_one(results: list[bool], k: int) -> float:
    """Return the chance that k of these samples hold a success, which is the unbiased pass@k."""
    return 1 - math.comb(results.count(False), k) / math.comb(len(results), k)
