"""Fitting the router and the thresholds for escalation to what each route did on the dev tasks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray

from misstep.agents.spec import RolloutSpec, Run
from misstep.config.schema import Hierarchy
from misstep.rollouts.runner import RolloutRunner
from misstep.types.calibration import Calibration
from misstep.types.episode import LARGE, PLANNER, Episode
from misstep.types.routing import (
    DIRECT,
    LARGE_ROUTE,
    SMALL,
    Router,
    Routing,
    confidence_in,
    plan_probability,
    words_of,
)

Array = NDArray[np.float64]
ESCALATED = "escalated"
ALWAYS = 1.01
PLAN_CUTS = 20
"""About this many thresholds for the first plan are tried. Each more is a chance to fit noise."""
RIDGE = 10.0
"""Dev tasks are few, so a word must be seen in about this many before it counts for much."""
THRIFT = (0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0, 2.0)
"""Each value is the success that a router would give up to save the mean cost of the dearest route."""


@dataclass(frozen=True)
class Fitted:
    routing: Routing
    success: float | None = None
    cost: float | None = None
    """Cost and success are means over dev tasks, each routed by a router that had not seen it."""
    met: bool = True
    routes: dict[str, dict[str, float]] = field(default_factory=dict)
    """This holds the `success` and `cost` of each route that took every dev task, to choose an aim by."""


def fit(runner: RolloutRunner, run_for: Callable[[str], Run], calibration: Calibration) -> Fitted:
    """Play the dev tasks by each route, and fit a routing. `run_for` is told the route that it plays."""
    aims, has_large = runner.config.hierarchy, LARGE[PLANNER] in runner.config.roles
    specs = [
        RolloutSpec(task, f"dev/{task.id}", faults="dev", calibration=calibration)
        for task in runner.splits.dev
    ]
    if not specs:
        return Fitted(Routing(screen=aims.screen))
    small = run_for(SMALL)(specs)
    always = Routing(threshold=ALWAYS, screen=aims.screen)
    escalating = [RolloutSpec.after(episode, routing=always, calibration=calibration) for episode in small]
    played = {SMALL: small, ESCALATED: run_for(ESCALATED)(escalating) if has_large else small}
    if has_large:  # It gets each goal untouched, so this also stands for the router's large route.
        handed = [replace(spec, routing=Routing(plan_threshold=ALWAYS, screen=aims.screen)) for spec in specs]
        played[LARGE_ROUTE] = run_for(LARGE_ROUTE)(handed)
    for route in (DIRECT, *aims.executors) if aims.router or aims.executors else ():
        played[route] = run_for(route)([replace(spec, route=route) for spec in specs])
    kept = [i for i in range(len(specs)) if all(episodes[i].is_measured for episodes in played.values())]
    return choose({route: [episodes[i] for i in kept] for route, episodes in played.items()}, aims)


def choose(played: Mapping[str, Sequence[Episode]], aims: Hierarchy) -> Fitted:
    """Choose the routing that best meets the aims or, with none, solves the most at the least cost."""
    if not played[SMALL]:
        return Fitted(Routing(screen=aims.screen), met=aims.target is None and aims.budget is None)
    results, costs = _table(played)
    options = list(_options(played, results, costs))
    fitting = [
        option
        for option in options
        if (option.success or 0) >= (aims.target or 0) and (option.cost or 0) <= (aims.budget or np.inf)
    ]
    cheapest_first = bool(fitting) if aims.target is not None else not fitting
    routes = {
        route: {"success": float(results[route].mean()), "cost": float(costs[route].mean())}
        for route in played
        if route != ESCALATED
    }
    # Dev tasks are too few to show every gain, so a budget that is left goes to the better model.
    spends = aims.budget and LARGE_ROUTE in routes and results[LARGE_ROUTE].sum() > results[SMALL].sum()

    def rank(option: Fitted) -> tuple[float, ...]:
        cost, failure = round(option.cost or 0, 12), -(option.success or 0)
        if cheapest_first:
            return cost, failure
        return failure, -option.routing.plan_threshold if spends else 0, cost

    best = min(fitting or options, key=rank)
    routing = best.routing.model_copy(update={"screen": aims.screen})
    return replace(best, routing=routing, met=bool(fitting), routes=routes)


def _options(
    played: Mapping[str, Sequence[Episode]], results: Mapping[str, Array], costs: Mapping[str, Array]
) -> Iterator[Fitted]:
    """Yield the candidate routings, the simplest first so that they win a tie."""
    confidences = np.array([confidence_in(episode) for episode in played[SMALL]])
    plans = np.array([plan_probability(episode) for episode in played[SMALL]])
    thresholds = _cuts(confidences)
    plan_thresholds = _cuts(plans)[:: 1 + len(plans) // PLAN_CUTS] if LARGE_ROUTE in played else [0.0]
    routes = [route for route in played if route != ESCALATED]
    guesser = _Ridge([episode.task.goal for episode in played[SMALL]]) if DIRECT in played else None

    def small_route(table: Mapping[str, Array], threshold: float, plan_threshold: float = 0.0) -> Array:
        begun = np.where(confidences < threshold, table[ESCALATED], table[SMALL])
        return np.where(plans < plan_threshold, table[LARGE_ROUTE], begun) if plan_threshold else begun

    def by_route(table: Mapping[str, Array], threshold: float) -> Array:
        small = small_route(table, threshold)
        return np.stack([small if route == SMALL else table[route] for route in routes], axis=1)

    for plan_threshold, threshold in product(plan_thresholds, thresholds):
        success, cost = (small_route(table, threshold, plan_threshold) for table in (results, costs))
        routing = Routing(threshold=threshold, plan_threshold=plan_threshold)
        yield Fitted(routing, float(success.mean()), float(cost.mean()))
    for threshold in thresholds[:: 1 + len(thresholds) // 16] if guesser else ():
        success, cost = by_route(results, threshold), by_route(costs, threshold)
        for thrift in THRIFT:
            worth = success - thrift * cost / (cost.mean(axis=0).max() or 1)
            assert guesser
            taken = np.arange(len(worth)), guesser.left_out(worth).argmax(axis=1)
            routing = Routing(threshold=threshold, router=guesser.router(routes, worth))
            yield Fitted(routing, float(success[taken].mean()), float(cost[taken].mean()))


def _cuts(values: Array) -> list[float]:
    """Return thresholds that take none of the values, then one level more each, then all."""
    levels = sorted({0.0, *values[values >= 0]})
    return [0.0, *((low + high) / 2 for low, high in pairwise(levels)), ALWAYS]


def _table(played: Mapping[str, Sequence[Episode]]) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return each task's success and cost, by route. With no prices, cost is remote calls, or tokens."""
    everything = [episode.cost for episodes in played.values() for episode in episodes]
    unit = next((u for u in ("money", "remote_calls") if any(getattr(c, u) for c in everything)), "tokens")
    return (
        {route: np.array([float(bool(e.success)) for e in episodes]) for route, episodes in played.items()},
        {
            route: np.array([float(getattr(e.cost, unit)) for e in episodes])
            for route, episodes in played.items()
        },
    )


class _Ridge:
    """Ridge regression on which words a goal holds, around the mean."""

    def __init__(self, goals: Sequence[str]) -> None:
        bags = [set(words_of(goal)) for goal in goals]
        self._words = sorted(word for word in set().union(*bags) if sum(word in bag for bag in bags) > 1)
        held = np.array([[word in bag for word in self._words] for bag in bags], dtype=float)
        self._mean = held.mean(axis=0)
        centred = held - self._mean
        self._solver = np.linalg.solve(centred @ centred.T + RIDGE * np.eye(len(goals)), centred).T
        self._hat = centred @ self._solver + 1 / len(goals)

    def left_out(self, values: Array) -> Array:
        """Return, for each goal, what a fit to all the others predicts."""
        leverage = np.minimum(self._hat.diagonal(), 1 - 1e-9)[:, None]
        return (self._hat @ values - leverage * values) / (1 - leverage)

    def router(self, routes: list[str], values: Array) -> Router:
        weights = self._solver @ values
        bias = values.mean(axis=0) - self._mean @ weights
        return Router.model_construct(
            routes=routes, bias=bias.tolist(), weights=dict(zip(self._words, weights.tolist(), strict=True))
        )
