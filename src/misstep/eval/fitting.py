"""Fitting the router and the thresholds for escalation to what each route did on the dev tasks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from misstep.agents.spec import RolloutSpec, Run
from misstep.backends.recorded import Recorded
from misstep.config.schema import Hierarchy
from misstep.data.tasks import first_few
from misstep.eval.ridge import Array, Ridge
from misstep.rollouts.runner import RolloutRunner
from misstep.types.calibration import Calibration
from misstep.types.episode import LARGE, PLANNER, Episode
from misstep.types.familiarity import Familiarity
from misstep.types.routing import (
    ALWAYS,
    DIRECT,
    HANDED_OVER,
    LARGE_ROUTE,
    SMALL,
    Prospects,
    Router,
    Routing,
    confidence_in,
    hashed_words,
    plan_probability,
    words_of,
)

ESCALATED = "escalated"
LATER = (ESCALATED, HANDED_OVER)
"""These ways begin as the small route does, so no router can choose them."""
CUTS = 20
"""About this many values of each threshold are tried. Each more is a chance to fit noise."""
HALVINGS, FEWEST = 50, 20
"""Dev tasks are halved this many times for cross-fitting, if there are at least `FEWEST`."""
MOST_REPLAYS, MOST_PHRASINGS = 1000, 2000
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
    held_out: dict[str, float] | None = None
    """This holds the `success` and `cost` on dev tasks when the routing was chosen without them."""


class _Option(NamedTuple):
    routing: Routing
    success: Array
    cost: Array
    """Both are by dev task."""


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
        changing = Routing(threshold=0, change_threshold=ALWAYS, screen=aims.screen)
        played[HANDED_OVER] = run_for(HANDED_OVER)([replace(spec, routing=changing) for spec in escalating])
    for route in (DIRECT, *aims.executors) if aims.router or aims.executors else ():
        played[route] = run_for(route)([replace(spec, route=route) for spec in specs])
    kept = [i for i in range(len(specs)) if all(episodes[i].is_measured for episodes in played.values())]
    measured = {route: [episodes[i] for i in kept] for route, episodes in played.items()}
    return choose(measured, aims, prospects_of(runner), familiarity_of(runner) if has_large else None)


def familiarity_of(runner: RolloutRunner) -> Familiarity | None:
    """Learn which goals are as near to training as dev tasks are. The fit holds only for those."""
    splits, share = runner.splits, runner.config.hierarchy.unfamiliar
    if not share or len(splits.dev) < FEWEST:
        return None
    taught = [task.goal for task in first_few(splits.train, MOST_PHRASINGS)]
    familiarity = Familiarity.of(taught, [task.goal for task in splits.dev], share)
    return familiarity if familiarity.least else None


def prospects_of(runner: RolloutRunner) -> Prospects | None:
    """Learn where the large model fails from its logs of training tasks, which cost nothing to replay.

    The small model is least sure of the tasks that no log taught it, and those are no use to hand over.
    """
    if not isinstance(large := runner.remote.get(LARGE[PLANNER]), Recorded):
        return None
    tasks = first_few([*filter(large.has, runner.splits.train)], MOST_REPLAYS)
    replays = runner.run([RolloutSpec(task, route=LARGE_ROUTE) for task in tasks], {LARGE[PLANNER]: large})
    if len(graded := [episode for episode in replays if episode.is_measured]) < FEWEST:
        return None
    ridge = Ridge([hashed_words(episode.task.goal) for episode in graded])
    [bias], weights = ridge.fit(np.array([[float(bool(episode.success))] for episode in graded]))
    return Prospects(bias=bias, weights={key: weight for key, [weight] in weights.items()})


def choose(
    played: Mapping[str, Sequence[Episode]],
    aims: Hierarchy,
    prospects: Prospects | None = None,
    familiarity: Familiarity | None = None,
) -> Fitted:
    """Choose the routing that best meets the aims or, with none, solves the most at the least cost."""
    if not played[SMALL]:
        return Fitted(Routing(screen=aims.screen), met=aims.target is None and aims.budget is None)
    results, costs = _table(played)
    routes = {
        route: {"success": float(results[route].mean()), "cost": float(costs[route].mean())}
        for route in played
        if route not in LATER
    }
    # Dev tasks are too few to show every gain, so a budget that is left goes to the better model.
    spends = bool(aims.budget) and LARGE_ROUTE in routes and results[LARGE_ROUTE].sum() > results[SMALL].sum()
    chooser = _Chooser(aims, spends)
    families = [[*family] for family in _families(played, results, costs, prospects, familiarity)]
    best, held_out = chooser.best([*chain(*families)]), None
    if len(played[SMALL]) >= FEWEST:
        settled, held_out = chooser.cross_fitted([family for family in families if family])
        best = settled if chooser.meets(settled) or not chooser.meets(best) else best
    if familiarity and not chooser.meets(best) and (bare := choose(played, aims, prospects)).met:
        return bare
    learned = {"screen": aims.screen, "prospects": prospects, "familiarity": familiarity}
    return Fitted(
        best.routing.model_copy(update=learned),
        float(best.success.mean()),
        float(best.cost.mean()),
        chooser.meets(best),
        routes,
        held_out,
    )


@dataclass(frozen=True)
class _Chooser:
    aims: Hierarchy
    spends: bool

    def meets(self, option: _Option) -> bool:
        return bool(self._fitting(option.success.mean(), option.cost.mean()))

    def best(self, options: Sequence[_Option]) -> _Option:
        success, cost = np.array([(o.success.mean(), o.cost.mean()) for o in options]).T
        return options[self._place(options, success, cost)]

    def cross_fitted(self, families: Sequence[Sequence[_Option]]) -> tuple[_Option, dict[str, float]]:
        """Choose on half of the tasks and measure on the other half, many times over.

        The family that does best so is taken, with the choice that routes most like its mean choice. The
        best of many thresholds on all the tasks would owe much of its lead to luck.
        """
        count, rng = len(families[0][0].success), np.random.default_rng(0)
        halves = np.array([rng.permutation(count) < count // 2 for _ in range(HALVINGS)])
        seen = np.concatenate([halves, ~halves])
        settled, figures = [], []
        for options in families:
            success, cost = np.array([o.success for o in options]), np.array([o.cost for o in options])
            picks = [self._place(options, success[:, own].mean(1), cost[:, own].mean(1)) for own in seen]
            figures.append((success[picks][~seen].mean(), cost[picks][~seen].mean()))
            usual = np.median(cost[picks], axis=0)
            settled.append(options[min(picks, key=lambda pick: np.abs(cost[pick] - usual).sum())])
        allowed = [place for place, option in enumerate(settled) if self.meets(option)] or range(len(settled))
        success, cost = np.array([figures[place] for place in allowed]).T
        place = allowed[self._place([settled[place] for place in allowed], success, cost, all_fit=True)]
        return settled[place], {"success": float(figures[place][0]), "cost": float(figures[place][1])}

    def _fitting(self, success: Array, cost: Array) -> NDArray[np.bool_]:
        return (success >= (self.aims.target or 0) - 1e-12) & (cost <= (self.aims.budget or np.inf))

    def _place(self, options: Sequence[_Option], success: Array, cost: Array, all_fit: bool = False) -> int:
        """Return the place of the option that best meets the aims, the first one in a tie."""
        fitting = self._fitting(success, cost) | all_fit
        cheapest_first = fitting.any() if self.aims.target is not None else not fitting.any()
        handing = [self.spends * (o.routing.plan_threshold + o.routing.change_threshold) for o in options]
        success, cost = success.round(12), cost.round(12)
        ranks = (cost, -success) if cheapest_first else (-success, -np.array(handing), cost)
        return int(np.lexsort((*reversed(ranks), ~fitting))[0])


def _families(
    played: Mapping[str, Sequence[Episode]],
    results: Mapping[str, Array],
    costs: Mapping[str, Array],
    prospects: Prospects | None,
    familiarity: Familiarity | None,
) -> Iterator[Iterator[_Option]]:
    """Yield the candidate routings by kind, the simplest first so that they win a tie."""
    confidences = np.array([confidence_in(episode) for episode in played[SMALL]])
    plans = np.array([plan_probability(episode) for episode in played[SMALL]])
    changes = np.array(
        [np.inf if e.change_confidence is None else e.change_confidence for e in played[SMALL]]
    )
    if prospects:
        failing = np.array([1 - prospects.chance(episode.task.goal) for episode in played[SMALL]])
        confidences, plans, changes = (
            np.where(own < 0, own, (own + failing) / 2) for own in (confidences, plans, changes)
        )
    if familiarity:
        plans = np.where([familiarity.knows(episode.task.goal) for episode in played[SMALL]], plans, -1)
    thresholds, routes = _cuts(confidences), [route for route in played if route not in LATER]

    def small_route(table: Mapping[str, Array], routing: Routing) -> Array:
        ends = np.where(confidences < routing.threshold, table[ESCALATED], table[SMALL])
        ends = np.where(changes < routing.change_threshold, table.get(HANDED_OVER, ends), ends)
        return np.where(plans < routing.plan_threshold, table.get(LARGE_ROUTE, ends), ends)

    def cascades(name: str, values: Sequence[float]) -> Iterator[_Option]:
        for value, threshold in product(values, thresholds):
            routing = Routing.model_validate({"threshold": threshold, name: value})
            yield _Option(routing, small_route(results, routing), small_route(costs, routing))

    def routers() -> Iterator[_Option]:
        guesser = Ridge([words_of(episode.task.goal) for episode in played[SMALL]])
        for threshold in thresholds:
            success, cost = (
                np.stack(
                    [(table | {SMALL: small_route(table, Routing(threshold=threshold))})[r] for r in routes],
                    axis=1,
                )
                for table in (dict(results), dict(costs))
            )
            for thrift in THRIFT:
                worth = success - thrift * cost / (cost.mean(axis=0).max() or 1)
                taken = np.arange(len(worth)), guesser.left_out(worth).argmax(axis=1)
                bias, weights = guesser.fit(worth)
                router = Router.model_construct(routes=routes, bias=bias, weights=weights)
                routing = Routing(threshold=threshold, router=router)
                yield _Option(routing, success[taken], cost[taken])

    yield cascades("plan_threshold", [0.0])
    if HANDED_OVER in played:
        yield cascades("change_threshold", _cuts(changes[changes < np.inf]))
    if LARGE_ROUTE in played:
        yield cascades("plan_threshold", _cuts(plans))
    if DIRECT in played:
        yield routers()


def _cuts(values: Array) -> list[float]:
    """Return thresholds that take none of the values, then a few levels more each, then all."""
    levels = sorted({0.0, *values[values >= 0]})
    between = [float(low + high) / 2 for low, high in pairwise(levels)]
    return [0.0, *between[:: 1 + len(between) // CUTS], ALWAYS]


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
