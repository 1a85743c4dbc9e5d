"""Monte Carlo tree search over attempts, on copies of the environment (as in LATS, arXiv 2310.04406)."""

import math
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from misstep.agents.agent import FullAgent
from misstep.types.episode import CRITIC, HANDED_BACK, Stop, Turn
from misstep.types.protocols import Halt
from misstep.types.reflection import Next, Reflection

EXPLORATION = 1.0
SURE = 0.9
"""A solved verdict with this confidence ends the search."""


@dataclass
class Node:
    agent: FullAgent
    parent: "Node | None" = None
    reflection: Reflection | None = None
    """This is the reflection on the attempt that led here."""
    children: list["Node"] = field(default_factory=list)
    draws: int = 0
    """This counts the plans drawn from here, those that repeated a sibling's included."""
    visits: int = 0
    total: float = 0.0
    is_end: bool = False


async def search(agent: FullAgent) -> list[Turn]:
    """Search, and return the turns of the best line. Nothing has been run on the environment itself."""
    settings, root, solved = agent.state.settings, Node(agent), []
    if settings.checklist_first:
        await agent.state.checklist(agent.state.playing(CRITIC))
    async with AsyncExitStack() as copies:
        with suppress(Halt):  # A spent budget ends the search, and what it found is still used.
            for number in range(settings.search_nodes):
                if not (node := _select(root, settings.search_width)):
                    break
                if not (child := await _expand(node, str(number), copies)) or not child.reflection:
                    continue
                _back_up(child, _value(child.reflection))
                solved += [child] if child.reflection.is_solved else []
                if child.reflection.is_solved and child.reflection.score >= SURE:
                    break
    best = max(solved, key=lambda node: node.total, default=root)
    # With nothing solved it takes the greedy line, as it would have without a search.
    while best.children:
        best = best.children[0]
    return best.agent.state.episode.turns[len(agent.state.episode.turns) :]


def _select(node: Node, width: int) -> Node | None:
    """Select a node by UCT. A node's next plan competes with its children, at the node's own mean value."""
    if node.is_end:
        return None

    def bound(mean: float, visits: int) -> float:
        return mean + EXPLORATION * math.sqrt(math.log(1 + node.visits) / visits)

    options = [(bound(c.total / c.visits, c.visits), _select(c, width)) for c in node.children]
    if node.draws < width:
        options.append((bound(node.total / max(1, node.visits), 1 + node.draws), node))
    return max((option for option in options if option[1]), key=lambda o: o[0], default=(0, None))[1]


async def _expand(node: Node, key: str, copies: AsyncExitStack) -> Node | None:
    """Add a child by running one more plan. A node's first plan is greedy, and the rest are sampled."""
    agent = await copies.enter_async_context(node.agent.fork(key, 1.0 if node.draws else 0.0))
    state = agent.state
    node.draws += 1
    has_ended = False
    try:
        await agent.execute(await agent.next_plan(node.reflection))
    except Halt as halt:
        if halt.stop is Stop.OUT_OF_BUDGET:
            raise
        if not (has_ended := halt.stop in HANDED_BACK):
            node.is_end = True
            return None
    calls = [step.action for step in state.episode.steps]
    if any(calls == [step.action for step in c.agent.state.episode.steps] for c in node.children):
        return None
    agent.state.transcript = state.transcript.fork(state.episode, key, 0.0)  # Values are not sampled.
    reflection = await agent.critique()
    is_spent = has_ended or len(state.attempts) >= state.settings.max_attempts
    node.children.append(Node(agent, node, reflection))
    node.children[-1].is_end = is_spent or reflection.next not in (Next.RETRY, Next.REPLAN)
    return node.children[-1]


def _value(reflection: Reflection) -> float:
    """Value an attempt. Failed ones all score near 0, so the share of the checklist met ranks them."""
    met = [entry.step is not None for entry in reflection.evidence]
    return reflection.score if reflection.is_solved else max(reflection.score, sum(met) / (2 * len(met) or 1))


def _back_up(node: Node | None, value: float) -> None:
    while node:
        node.visits, node.total, node = node.visits + 1, node.total + value, node.parent
