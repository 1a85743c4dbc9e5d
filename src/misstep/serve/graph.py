"""The planner, executor and critic as nodes of a LangGraph graph. Each makes one of the agent's own moves."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.graph import END, START, StateGraph
from langgraph.types import interrupt

from misstep.agents.agent import FullAgent
from misstep.agents.state import EpisodeState, Round
from misstep.agents.strategies import STOPS
from misstep.core.errors import UserError
from misstep.data.episode_files import episode_from
from misstep.render.log import log_line
from misstep.serve.pair import Runtime, run_to_end, task_for
from misstep.types.episode import CRITIC, PERSON, PLANNER, Stop
from misstep.types.plan import Plan, parse_plan, solution_lines
from misstep.types.protocols import Halt
from misstep.types.reflection import Reflection
from misstep.types.task import Cannot

EXECUTOR = "executor"
STUCK = (Stop.LOOPING, Stop.ESCALATED)


class State(TypedDict, total=False):
    goal: str
    plan: list[str]
    history: list[str]
    critique: dict[str, Any] | None
    iteration: int
    status: str
    answer: Any
    declined: bool
    record: dict[str, Any]
    """The record holds all that a node needs to go on, as plain data."""


Move = Callable[[FullAgent, dict[str, Any]], Awaitable[None]]


def build_graph(runtime: Runtime, tools: Any, hand_over: bool) -> StateGraph[State]:
    if CRITIC not in runtime.policies:
        raise UserError("The graph needs a critic. Load a bundle that was trained with `strategy: reflect`.")
    graph = StateGraph(State)
    for name, move in ((PLANNER, _plan), (EXECUTOR, _execute), (CRITIC, _critique)):
        blocking, awaited = (partial(_node, runtime, tools, move, in_place) for in_place in (False, True))
        graph.add_node(name, RunnableLambda(partial(_blocking, blocking), awaited, name=name))
    graph.add_node(PERSON, _ask)

    def after(following: str) -> Callable[[State], str]:
        def choose(state: State) -> str:
            stop = state["record"]["episode"]["stop"]
            return following if stop == Stop.PAUSED else PERSON if hand_over and stop in STUCK else END

        return choose

    graph.add_edge(START, PLANNER)
    for name, following in ((PLANNER, EXECUTOR), (EXECUTOR, CRITIC), (CRITIC, PLANNER)):
        graph.add_conditional_edges(name, after(following), [following, PERSON, END])
    graph.add_conditional_edges(
        PERSON, lambda s: PLANNER if s["record"].get("advice") else END, [PLANNER, END]
    )
    return graph


async def _plan(agent: FullAgent, record: dict[str, Any]) -> None:
    episode, turns = agent.state.episode, len(agent.state.episode.turns)
    plan = await agent.next_plan(episode.reflections[-1] if agent.state.attempts else None)
    record["plan"] = _stored(plan)
    record["is_retry"] = len(episode.turns) == turns


async def _execute(agent: FullAgent, record: dict[str, Any]) -> None:
    await agent.execute(_plan_in(record))
    record["plan"] = _stored(agent.last_plan)


async def _critique(agent: FullAgent, record: dict[str, Any]) -> None:
    reflection = await agent.critique()
    if reflection.next in STOPS:
        raise Halt(STOPS[reflection.next], reflection.advice)


def _ask(state: State) -> State:
    episode = state["record"]["episode"]
    advice = interrupt({"goal": state["goal"], "history": state["history"], "reason": episode["reason"]})
    if not advice:
        return {}
    going = {"episode": episode | {"stop": str(Stop.PAUSED)}, "start": len(episode["attempts"])}
    return {"record": state["record"] | going | {"advice": str(advice)}}


async def _node(
    runtime: Runtime, tools: Any, move: Move, in_place: bool, state: State, config: RunnableConfig
) -> State:
    record = dict(state.get("record", {}))
    if record and (
        record["episode"]["stop"] != Stop.PAUSED or record["episode"]["task"]["goal"] != state["goal"]
    ):
        record = {}  # A new goal on an old thread.
    tools = config.get("configurable", {}).get("tools", tools)
    async with _resumed(runtime, tools, in_place, state, record) as agent:
        episode = agent.state.episode
        try:
            await move(agent, record)
        except Halt as halt:
            episode.stop, episode.reason = halt.stop, str(halt)
            record.pop("advice", None)
    reflection = episode.reflections[-1] if episode.reflections else None
    return {
        "plan": [f"{number}. {text}" for number, text, *_ in record.get("plan", [])],
        "history": [log_line(step, runtime.config.agent.max_result_chars) for step in episode.steps],
        "critique": reflection.model_dump(mode="json") if reflection else None,
        "iteration": len(episode.attempts),
        "status": episode.status,
        "answer": str(episode.answer) if isinstance(episode.answer, str) else episode.answer,
        "declined": isinstance(episode.answer, Cannot),
        "record": record | {"episode": episode.model_dump(mode="json")},
    }


def _blocking(node: Callable[..., Any], state: State, config: RunnableConfig) -> State:
    return run_to_end(node(state, config))


@asynccontextmanager
async def _resumed(
    runtime: Runtime, tools: Any, in_place: bool, state: State, record: dict[str, Any]
) -> AsyncIterator[FullAgent]:
    if tools is None or isinstance(tools, type | str):
        raise UserError("A graph's tools must outlive its nodes. Give a list of functions, or an object.")
    task = task_for(state.get("goal", ""), {})
    async with runtime.environments(tools, in_place).open(task) as env:
        agent = FullAgent(EpisodeState(runtime.spec(task), env, runtime.policies, runtime.config))
        if record:
            advice = Reflection(advice=record["advice"]) if record.get("advice") else None
            agent.state.round = Round(record.get("start", 0), advice)
            agent.restore(episode_from(record["episode"]), _plan_in(record), record.get("is_retry", False))
        yield agent


def _stored(plan: Plan) -> list[list[Any]]:
    return [[call.number, "\n".join(solution_lines([call])), call.line, call.problem] for call in plan]


def _plan_in(record: dict[str, Any]) -> Plan:
    return [
        replace(parse_plan(f"{number}. {text}", number)[0], line=line, problem=problem)
        for number, text, line, problem in record.get("plan", [])
    ]
