"""Testing the hierarchy: how much of the large model's lead it recovers, and for how many of its calls."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from statistics import fmean
from typing import Any

from misstep.agents.loop import LOW_VALUE
from misstep.agents.spec import RolloutSpec
from misstep.config.schema import Config
from misstep.eval.fitting import Fitted
from misstep.rollouts.metrics import large_calls
from misstep.types.episode import LARGE, PLANNER, ROUTER, Episode
from misstep.types.routing import HANDED_OVER, LARGE_ROUTE, SMALL, Routing, plan_probability

SMALL_ALONE, LARGE_ALONE, WHOLE = "small_alone", "large_alone", "hierarchy"
SCREENED = "large_screened"
MOST = 0.8
"""A sweep is compared with random escalation at this share of the large model's lead."""
CURVE_POINTS = 50
MILLION = 1_000_000


def applies(config: Config) -> bool:
    aims = config.hierarchy
    return bool({LARGE[PLANNER], ROUTER} & config.roles.keys() or aims.router or aims.executors)


def specs(
    config: Config, small: Sequence[Episode], fresh: Sequence[RolloutSpec], routing: Routing
) -> dict[str, list[RolloutSpec]]:
    """Return each arm's specs. Where the hierarchy begins as the small model did, it replays those turns."""
    is_routed = routing.router or ROUTER in config.roles
    begun = [
        spec
        if is_routed or plan_probability(episode) < routing.for_goal(spec.task.goal).plan_threshold
        else RolloutSpec.after(episode)
        for spec, episode in zip(fresh, small, strict=True)
    ]
    large = {LARGE_ALONE: [replace(spec, route=LARGE_ROUTE) for spec in fresh]}
    if routing.screen:
        large[SCREENED] = [replace(spec, routing=routing) for spec in large[LARGE_ALONE]]
    whole = {WHOLE: [replace(spec, routing=routing) for spec in begun]}
    return large | whole if LARGE[PLANNER] in config.roles else whole


def summarise(played: Mapping[str, Sequence[Episode]], fitted: Fitted) -> dict[str, Any]:
    summary = {
        "threshold": fitted.routing.threshold,
        "plan_threshold": fitted.routing.plan_threshold,
        "change_threshold": fitted.routing.change_threshold,
        "prospects": bool(fitted.routing.prospects),
        "dev": {key: getattr(fitted, key) for key in ("success", "cost", "met", "routes", "held_out")},
        "routes": dict(Counter(map(_way, played[WHOLE]))),
    }
    if familiarity := fitted.routing.familiarity:
        summary["unfamiliar"] = fmean(not familiarity.knows(episode.task.goal) for episode in played[WHOLE])
    if LARGE_ALONE not in played:
        return summary
    handed = SCREENED if SCREENED in played else LARGE_ALONE
    arms = (played[arm] for arm in (SMALL_ALONE, LARGE_ALONE, WHOLE, handed))
    tasks = [row for row in zip(*arms, strict=True) if all(episode.is_measured for episode in row)]
    if not tasks:
        return summary
    small, large, whole, given = (fmean(bool(row[arm].success) for row in tasks) for arm in range(4))
    calls, given_calls = (fmean(large_calls(row[arm]) for row in tasks) for arm in (2, 3))

    def at_random(success: float) -> float:
        """Return the calls that random hand-overs need for this success, screened if the hierarchy's are."""
        share = (success - small) / (given - small) if given > small else 1.0
        return given_calls * min(1.0, max(0.0, share))

    recovered = (whole - small) / (large - small) if large > small else None
    sweep = _sweep([(row[0], row[3]) for row in tasks], small, large)
    handed_over = fmean(bool(large_calls(row[2])) for row in tasks)
    return summary | {
        "money": {
            arm: _worth([row[place] for row in tasks])
            for place, arm in ((1, LARGE_ALONE), (0, SMALL_ALONE), (2, WHOLE))
        },
        "handed_over": handed_over,
        "random_success": small + handed_over * (given - small),
        "gap": large - small,
        "recovered": recovered,
        "large_calls": calls,
        "random_calls": None if recovered is None else at_random(whole),
        "sweep": sweep and sweep | {"random_calls": at_random(small + MOST * (large - small))},
    }


def _worth(episodes: Sequence[Episode]) -> dict[str, float]:
    return {
        "success": fmean(bool(episode.success) for episode in episodes),
        "wrong_change_rate": fmean(bool(episode.changed and not episode.success) for episode in episodes),
        "large_calls_per_task": fmean(map(large_calls, episodes)),
        "cost_per_million": MILLION * fmean(episode.cost.money for episode in episodes),
    }


def _sweep(tasks: Sequence[tuple[Episode, Episode]], small: float, large: float) -> dict[str, Any] | None:
    """Return what each threshold for the first plan would give, with no escalation after it.

    A goal that is handed over untouched ends as it did on the large route, so nothing need be run.
    """
    free = [pair for pair in tasks if pair[0].turns and LOW_VALUE not in pair[0].task.tags]
    free.sort(key=lambda pair: plan_probability(pair[0]))
    solved, calls = sum(bool(kept.success) for kept, _ in tasks), 0
    money = sum(kept.cost.money for kept, _ in tasks)
    totals = [(solved, calls, money)]
    for _, alike in groupby(free, lambda pair: plan_probability(pair[0])):
        for kept, other in alike:
            solved += bool(other.success) - bool(kept.success)
            calls += large_calls(other)
            money += other.cost.money + kept.turns[0].price - kept.cost.money
        totals.append((solved, calls, money))
    if len(totals) < 3:
        return None
    keys = ("success", "large_calls_per_task", "cost_per_task")
    curve = [{key: total / len(tasks) for key, total in zip(keys, point, strict=True)} for point in totals]
    # The first point to get there may owe that to luck, so all the later ones must be there too.
    needed = small + MOST * (large - small) - 1e-9
    held = list(takewhile(lambda point: point["success"] >= needed, reversed(curve))) if large > small else []
    return {
        "curve": [*curve[: -1 : 1 + len(curve) // CURVE_POINTS], curve[-1]],
        "recovered": MOST,
        "large_calls": held[-1]["large_calls_per_task"] if held else None,
    }


def _way(episode: Episode) -> str:
    route = episode.route or SMALL
    return (
        f"{route}, then large" if route not in (LARGE_ROUTE, HANDED_OVER) and large_calls(episode) else route
    )
