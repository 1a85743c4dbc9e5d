"""Strategies: the order in which an agent makes its moves."""

import inspect
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from misstep import plugins
from misstep.agents.agent import FullAgent
from misstep.agents.search import search
from misstep.core.errors import UserError, describe, suggest
from misstep.types.episode import CRITIC, PLANNER, Stop
from misstep.types.protocols import Halt, Paused, Unavailable
from misstep.types.reflection import Next

STOPS = {Next.FINISH: Stop.FINISHED, Next.GIVE_UP: Stop.GAVE_UP, Next.ESCALATE: Stop.ESCALATED}
OWN_STOPS = (*STOPS.values(), Stop.OUT_OF_ATTEMPTS)
"""A user's strategy may return these stops."""


class Strategy(NamedTuple):
    run: Callable[[FullAgent], Awaitable[Stop]]
    roles: tuple[str, ...]
    """The roles are in the order in which they take turns. Each gets an adapter, unless it is remote."""
    whole_plans: bool = True
    """An attempt takes one turn."""
    searches: bool = False
    remembers: bool = False


async def reflect(agent: FullAgent) -> Stop:
    """Plan, run, and let the critic send the rest of the plan back for repair."""
    plan = await agent.plan()
    while True:
        await agent.execute(plan)
        reflection = await agent.critique()
        if reflection.next in STOPS:
            return STOPS[reflection.next]
        plan = await agent.next_plan(reflection)


async def plan_solve(agent: FullAgent) -> Stop:
    """Plan, run, and replan the rest from the log after an error. No error is taken for success."""
    plan = await agent.plan()
    while not await agent.execute(plan):
        plan = await agent.replan()
    return Stop.FINISHED


async def react(agent: FullAgent) -> Stop:
    """Think, call one tool and read its result, until the planner stops. Each error costs an attempt."""
    while not await agent.act():
        pass
    return Stop.FINISHED


async def rewoo(agent: FullAgent) -> Stop:
    """Plan once, gather the evidence, and let the solver answer from it."""
    ran = await agent.gather()
    await agent.solve()
    if ran or agent.state.episode.answer is not None:
        return Stop.FINISHED
    raise Halt(Stop.OUT_OF_ATTEMPTS, "a step failed, and this strategy does not replan")


async def lats(agent: FullAgent) -> Stop:
    """Search on copies, then take the best line for real. Where the tools answer otherwise, reflect."""
    if agent.state.may_search:
        agent.state.transcript.foresee(await search(agent))
    return await reflect(agent)


async def blind_retry(agent: FullAgent) -> Stop:
    """Retry as an engineer would with no critic: repeat what failed for a passing reason, or sample again."""
    plan = await agent.plan()
    while not await agent.execute(plan):
        again = agent.after_passing_fault()
        if again == [] and not agent.state.is_native:
            break
        plan = again or await agent.plan_afresh()
    return Stop.FINISHED


async def first_attempt(agent: FullAgent) -> Stop:
    return Stop.FINISHED if await agent.execute(await agent.plan()) else Stop.OUT_OF_ATTEMPTS


CONTROLS = {run.__name__: Strategy(run, (PLANNER,)) for run in (first_attempt, blind_retry)}
"""Evaluation compares with these controls. They are not trained, so a config cannot name them."""
STRATEGIES = {
    "react": Strategy(react, (PLANNER,), whole_plans=False),
    "plan_solve": Strategy(plan_solve, (PLANNER,)),
    "rewoo": Strategy(rewoo, (PLANNER,), whole_plans=False),
    "reflect": Strategy(reflect, (PLANNER, CRITIC)),
    "reflexion": Strategy(reflect, (PLANNER, CRITIC), remembers=True),
    "lats": Strategy(lats, (PLANNER, CRITIC), searches=True),
}


def find_strategy(name: str, key: str = "strategy") -> Strategy:
    """Return the strategy with this name. `key` is the setting that names it."""
    if ":" in name:
        return _users(name, key)
    if name not in STRATEGIES:
        hint = suggest(name, STRATEGIES) or f" Choose from {', '.join(STRATEGIES)}, or give path.py:name."
        raise UserError(f"`{key}` is `{name}`, which does not exist.{hint}")
    return STRATEGIES[name]


def _users(spec: str, key: str) -> Strategy:
    function, source = plugins.load(spec, key), spec.rpartition(":")[0]
    if not inspect.iscoroutinefunction(function):
        raise UserError(f"`{key}`: {spec} is not async. Write it as `async def name(agent) -> str`.")

    async def run(agent: FullAgent) -> Stop:
        try:
            stop = await function(agent)
        except (Halt, Paused, Unavailable, UserError):
            raise
        except Exception as error:
            raise UserError(f"{plugins.place_of(error, source)}: `{key}` raised {describe(error)}") from None
        if stop not in OWN_STOPS:
            raise UserError(f"`{key}`: {spec} returned {stop!r}. Return one of {', '.join(OWN_STOPS)}.")
        return Stop(stop)

    run.__doc__ = function.__doc__
    return Strategy(run, (PLANNER, CRITIC) if getattr(function, "critic", True) else (PLANNER,))
