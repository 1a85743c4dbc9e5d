"""Strategies: the order in which an agent makes its moves."""

from collections.abc import Awaitable, Callable

from misstep.core.episode import Stop
from misstep.core.errors import UserError, suggest
from misstep.core.reflection import Next
from misstep.rollouts.agent import Agent

Strategy = Callable[[Agent], Awaitable[Stop]]
STOPS = {Next.FINISH: Stop.FINISHED, Next.GIVE_UP: Stop.GAVE_UP, Next.ESCALATE: Stop.ESCALATED}


async def reflect(agent: Agent) -> Stop:
    """Plan, run, and let the critic send the rest of the plan back for repair."""
    plan = await agent.plan()
    while True:
        await agent.execute(plan)
        reflection = await agent.critique()
        if reflection.next in STOPS:
            return STOPS[reflection.next]
        again = agent.retry() if reflection.next is Next.RETRY else []
        plan = again or await agent.replan(reflection)


STRATEGIES: dict[str, Strategy] = {"reflect": reflect}


def find_strategy(name: str) -> Strategy:
    if name not in STRATEGIES:
        hint = suggest(name, STRATEGIES) or f" Choose from: {', '.join(STRATEGIES)}."
        raise UserError(f"`strategy` is `{name}`, which does not exist.{hint}")
    return STRATEGIES[name]
