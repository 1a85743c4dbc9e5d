import asyncio

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import misstep
from endpoint import endpoint
from scenes import SOLVED, failed
from served import library, scripted_roles

THREAD = {"configurable": {"thread_id": "1"}}


@pytest.mark.parametrize("is_async", [False, True])
def test_the_graph_asks_the_models_just_what_the_built_in_loop_does(load, model, is_async):
    load().solve("Lend Dune to ben.", library())
    expected, graph = [request["messages"] for request in model.requests], load().graph().compile()
    model.requests.clear()
    given = {"goal": "Lend Dune to ben."}, {"configurable": {"tools": (tools := library())}}
    state = asyncio.run(graph.ainvoke(*given)) if is_async else graph.invoke(*given)
    assert [request["messages"] for request in model.requests] == expected
    assert (state["answer"], state["iteration"], state["critique"]["verdict"]) == (
        "Lent to Ben.",
        2,
        "solved",
    )
    assert tools.loans == {"Dune": "Ben"}


def test_a_checkpoint_carries_on_in_a_new_graph_and_a_thread_takes_a_new_goal(load):
    saver, tools = InMemorySaver(), library()
    load().graph(tools).compile(saver, interrupt_before=["executor"]).invoke(
        {"goal": "Lend Dune to Ben."}, THREAD
    )
    assert not tools.loans
    graph = load().graph(tools).compile(saver)
    assert graph.invoke(None, THREAD)["status"] == "completed"
    assert graph.invoke({"goal": "Lend Emma to Ana."}, THREAD)["iteration"] == 1
    assert tools.loans == {"Dune": "Ben", "Emma": "Ana"}


def test_it_interrupts_for_a_person_whose_advice_reaches_the_planner(load, model):
    graph = load().graph(library(), hand_over=True).compile(InMemorySaver())
    [asked] = graph.invoke({"goal": "Lend Dune to nobody."}, THREAD)["__interrupt__"]
    assert asked.value["reason"] == "who is that?"
    state = graph.invoke(Command(resume="try a capital"), THREAD)
    assert any('find_member("Nobody")' in line for line in state["history"])


def test_a_retry_makes_no_new_plan_and_repeats_no_finished_step(finished_run):
    made, said = [], iter(["1. pay()\n2. send()", "send", failed("retry", cause="transient"), SOLVED])

    def pay():
        made.append("pay")

    def send():
        made.append("send")
        assert made.count("send") > 1, "busy"

    with endpoint(lambda body: next(said)) as model:
        graph = misstep.load(finished_run, *scripted_roles(model)).graph([pay, send]).compile()
        assert graph.invoke({"goal": "go"})["status"] == "completed"
    assert made == ["pay", "send", "send"]


@pytest.mark.parametrize("as_graph", [False, True])
def test_a_repair_still_has_its_advice_after_it_stops_to_look(finished_run, as_graph):
    said = iter(["1. look()", "send", failed(advice="send it"), "2. look()\n...", "3. send()", SOLVED])

    def look():
        pass

    def send():
        pass

    with endpoint(lambda body: next(said)) as model:
        pair = misstep.load(finished_run, *scripted_roles(model))
        if as_graph:
            pair.graph([look, send]).compile().invoke({"goal": "go"})
        else:
            pair.solve("go", [look, send])
    *_, last_step, advice = model.requests[-2]["messages"][-1]["content"].split("\n")
    assert last_step.startswith("2. look()")
    assert advice.endswith("send it")
