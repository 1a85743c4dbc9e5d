import ast
import asyncio
import copy
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from misstep import Task, UserError, plugins
from misstep.agents.spec import RolloutSpec
from misstep.config.reader import read_config
from misstep.envs.classes import Environments
from misstep.envs.executor import Executor
from misstep.rollouts.runner import RolloutRunner
from misstep.types.plan import solution_plan
from scenes import ROOT

pytestmark = pytest.mark.skipif(not os.environ.get("WORKBENCH_DIR"), reason="WORKBENCH_DIR is not set")
workbench = plugins.load_module(f"{ROOT}/rollouts/workbench.py", "tasks")
source = plugins.load_module(f"{ROOT}/rollouts/workbench_source.py", "tasks")
check = plugins.load(f"{ROOT}/rewards/workbench_checker.py:check", "checker")
SEND = ["email.send_email", {"recipient": "a@b.c", "subject": "Hi", "body": "Hello"}]
DELETE = ["email.delete_email", {"email_id": "00000373"}]


def after(*calls):
    office = workbench.Office()
    office.reset()
    for call in calls:
        workbench.replay(office, *call)
    return office


def test_the_splits_are_disjoint_and_offer_the_golds_tools():
    splits = [workbench.train(), workbench.dev(), workbench.test()]
    assert [len(split) for split in splits] == [505, 48, 137]
    tasks = [task for split in splits for task in split]
    assert len({task["goal"] for task in tasks}) == len({task["id"] for task in tasks}) == 690
    assert all(name in task["tools"] for task in tasks for name, _ in task["setup"]["gold"])


def test_solutions_played_at_once_solve_their_tasks():
    environments = Environments(workbench.Office, 30)

    async def solved(task):
        async with environments.open(task) as env:
            await Executor(env).run(solution_plan(task))
            assert list(env.tools) == task.tools
            return await env.inspect(lambda office: check(task, office, None))

    async def play():
        async with environments.open(Task(goal="g")) as env:
            assert Counter(tool.read_only for tool in env.tools.values()) == {True: 13, False: 14}
            [address] = await env.run([("company_directory.find_email_address", {"name": "luis"})])
            assert address.result == ["luis.ortiz@atlas.com"]
        return await asyncio.gather(*(solved(Task(**task)) for task in workbench.dev()))

    assert all(asyncio.run(play()))


def test_offices_and_their_copies_share_no_state():
    forward = ["email.forward_email", {"email_id": "00000373", "recipient": "a@b.c"}]
    with ThreadPoolExecutor(4) as threads:
        offices = list(threads.map(lambda _: after(forward), range(8)))
    twin = copy.deepcopy(offices[0])
    workbench.replay(twin, *DELETE)
    assert twin.snapshot()["email"]["deleted"] == ["00000373"]
    assert all(office.snapshot() == offices[0].snapshot() for office in offices)
    assert len(offices[0].snapshot()["email"]["written"]) == 1
    assert after().snapshot() == after(SEND, ["email.delete_email", {"email_id": "500"}]).snapshot() == {}


def test_a_folder_that_is_no_checkout_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_DIR", str(tmp_path))
    with pytest.raises(UserError, match="is not a checkout"):
        workbench.test()


@pytest.mark.slow
def test_logs_are_of_training_tasks_only_and_can_be_imported(cli, tmp_path):
    logs = list(workbench.logs())
    goals = Counter(log["messages"][0]["content"] for log in logs)
    both_runs = Counter({task["goal"]: 2 for task in workbench.train()})
    assert goals <= both_runs and goals.total() == 846
    assert not any('"action":' in log["messages"][-1]["content"] for log in logs)
    (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, logs[::20])))
    assert "error" not in cli("import", tmp_path / "logs.jsonl", "--out", tmp_path / "episodes.jsonl")


def makers_is_correct():
    """Load the makers' grader alone. It calls `eval`, so it is given only their published logs and gold."""
    path = source.checkout() / "src/evals/utils.py"
    wanted = ("execute_actions_and_reset_state", "is_correct")
    body = [node for node in ast.parse(path.read_text()).body if getattr(node, "name", "") in wanted]
    toolkits = ("calendar", "email", "analytics", "project_management", "customer_relationship_manager")
    # Fresh copies of the modules leave those that every Office starts from untouched.
    names = {name: source._run.__wrapped__(f"src.tools.{name}") for name in (*toolkits, "company_directory")}
    names["DOMAINS"] = [names[name] for name in toolkits]
    for module in names["DOMAINS"]:  # Parsing every file eight times for each run would take minutes.
        read = cache(module.pd.read_csv)
        module.pd.read_csv = lambda path, read=read, **options: read(path, **options).copy()
    exec(compile(ast.Module(body, []), path, "exec"), names)
    return cache(lambda made, gold, error: names["is_correct"](made, gold, error))


@pytest.mark.slow
def test_the_checker_agrees_with_the_makers_on_all_of_gpt4s_runs():
    def texts(cell):
        return tuple(text.replace("\n", "\\n") for text in ast.literal_eval(cell))

    is_correct, solved = makers_is_correct(), Counter()
    tasks = {task["goal"]: Task(**task) for task in workbench.tasks()}
    held_out = {task["goal"] for task in workbench.test()}
    files = (source.checkout() / "data/processed/queries_and_answers").glob("*.csv")
    gold = {row["query"]: texts(row["answer"]) for path in files for row in workbench._read(path)}
    idle = [{"query": goal, "function_calls": "[]", "error": "", "offered": "nothing"} for goal in tasks]
    for run in [*workbench.runs(), *idle]:
        goal, office = run["query"], after(*workbench.calls_in(run["function_calls"]))
        verdict = not run["error"] and check(tasks[goal], office, None)
        if run["offered"] != "nothing":
            assert verdict == is_correct(texts(run["function_calls"]), gold[goal], run["error"]), goal
        solved[run["offered"], 690] += verdict
        solved[run["offered"], 137] += verdict and goal in held_out
    counts = {offered: (solved[offered, 690], solved[offered, 137]) for offered, _ in solved}
    assert counts == {"domains": (340, 64), "all": (294, 60), "nothing": (124, 20)}


def test_the_logs_recipe_shows_no_gold_and_its_replay_solves_what_gpt4_did():
    overrides = [f"logs={ROOT}/rollouts/workbench_logs.py:gpt4", "format=plan"]
    runner = RolloutRunner(read_config(ROOT / "configs/workbench-logs.yaml", overrides))
    splits = runner.splits
    assert not any(task.setup for task in [*splits.train, *splits.dev, *splits.test])
    assert not {task.goal for task in splits.train + splits.dev} & {task.goal for task in splits.test}
    episodes = runner.run([RolloutSpec(task, route="large") for task in splits.test], runner.remote)
    assert (sum(e.success for e in episodes), sum(e.changed and not e.success for e in episodes)) == (64, 29)
