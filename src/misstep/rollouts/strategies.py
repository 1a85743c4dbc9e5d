"""Strategies: the order in which an agent makes its moves."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from misstep.core.episode import CRITIC, PLANNER, Stop
from misstep.core.errors import UserError, suggest
from misstep.core.reflection import Next
from misstep.rollouts.agent import Agent

STOPS = {Next.FINISH: Stop.FINISHED, Next.GIVE_UP: Stop.GAVE_UP, Next.ESCALATE: Stop.ESCALATED}


class Strategy(NamedTuple):
    run: Callable[[Agent], Awaitable[Stop]]
    roles: tuple[str, ...]
    """In the order in which they take turns. Each gets an adapter."""


async def reflect(agent: Agent) -> Stop:
    """Plan, run, and let the critic send the rest of the plan back for repair."""
    plan = await agent.plan()
    while True:
        await agent.execute(plan)
        reflection = await agent.critique()
        if reflection.next in STOPS:
            return STOPS[reflection.next]
        again = agent.retry(reflection.step) if reflection.next is Next.RETRY else []
        plan = again or await agent.replan(reflection)


async def plan_solve(agent: Agent) -> Stop:
    """Plan, run, and replan the rest from the log after an error. No error is taken for success."""
    plan = await agent.plan()
    while not await agent.execute(plan):
        plan = await agent.replan()
    return Stop.FINISHED


async def blind_retry(agent: Agent) -> Stop:
    """After an error, try another plan, knowing nothing of the last."""
    plan = await agent.plan()
    while not await agent.execute(plan):
        plan = await agent.plan_afresh()
    return Stop.FINISHED


async def first_attempt(agent: Agent) -> Stop:
    return Stop.FINISHED if await agent.execute(await agent.plan()) else Stop.OUT_OF_ATTEMPTS


CONTROLS = {run.__name__: Strategy(run, (PLANNER,)) for run in (first_attempt, blind_retry)}
"""For evaluation to compare with. They are not trained, so a config cannot name them."""
STRATEGIES = {"reflect": Strategy(reflect, (PLANNER, CRITIC)), "plan_solve": Strategy(plan_solve, (PLANNER,))}


def find_strategy(name: str) -> Strategy:
    if name not in STRATEGIES:
        hint = suggest(name, STRATEGIES) or f" Choose from: {', '.join(STRATEGIES)}."
        raise UserError(f"`strategy` is `{name}`, which does not exist.{hint}")
    return STRATEGIES[name]
