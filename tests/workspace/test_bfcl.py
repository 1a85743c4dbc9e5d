import importlib
import random
import sys
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from misstep import Task, plugins
from misstep.agents.spec import RolloutSpec
from misstep.config.reader import read_config
from misstep.rollouts.runner import RolloutRunner
from misstep.types.plan import parse_plan
from scenes import ROOT, SOLVED, Scripted, failed, play

pytestmark = pytest.mark.slow

as_task = plugins.load(f"{ROOT}/rollouts/bfcl.py:as_task", "tasks")
entries = plugins.load(f"{ROOT}/rollouts/bfcl_data.py:entries", "tasks")
wheel = plugins.load(f"{ROOT}/rollouts/bfcl_data.py:wheel", "tasks")
milestones = plugins.load(f"{ROOT}/rewards/bfcl_checker.py:milestones", "checker")


@pytest.fixture(scope="module")
def runner():
    return RolloutRunner(
        read_config(ROOT / "configs/bfcl.yaml", ["agent.max_attempts=2", "strategy=reflect", "format=plan"])
    )


@pytest.fixture
def official(monkeypatch):
    """BFCL's own checker, from its wheel. Its table of models needs every vendor's SDK, so it is left out."""
    monkeypatch.syspath_prepend(wheel())
    models = SimpleNamespace(
        MODEL_CONFIG_MAPPING=defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    )
    monkeypatch.setitem(sys.modules, "bfcl_eval.constants.model_config", models)
    module = importlib.import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")

    def accepts(entry, calls, category):
        output = [{name: arguments} for name, arguments in calls]
        try:
            verdict = module.ast_checker(
                entry["function"], output, entry["ground_truth"], module.Language.PYTHON, category, "m"
            )
        except AttributeError:  # It crashes on a list whose items should be dicts and are not.
            return False
        return verdict["valid"]

    return accepts


def altered(value):
    yield from (None, "", str(value), [value], 0, True)
    if isinstance(value, str):
        yield from (value.upper(), f" {value}.", value + "x", value.replace(" ", "_"))
    elif isinstance(value, int | float):
        yield from (float(value), int(value), value + 1)
    elif isinstance(value, list):
        yield from (value[::-1], value[1:], [])
        yield from ([other, *value[1:]] for first in value[:1] for other in altered(first))
    elif isinstance(value, dict):
        yield from (value | {"extra": 1}, dict(list(value.items())[1:]))
        yield from (value | {key: other} for key in list(value)[:1] for other in altered(value[key]))


def replies(entry, calls, rng):
    yield from (calls, calls[::-1], calls[1:], calls + calls[:1], [])
    index = rng.randrange(len(calls))
    name, arguments = calls[index]
    changes = [(function["name"], arguments) for function in entry["function"]] + [
        (name, arguments | {"zz": 1})
    ]
    for key, options in entry["ground_truth"][index][name].items():
        changes.append((name, {k: v for k, v in arguments.items() if k != key}))
        changes += [(name, arguments | {key: value}) for value in [*options, *altered(arguments.get(key, 1))]]
    yield from ([*calls[:index], change, *calls[index + 1 :]] for change in changes)


@pytest.mark.parametrize(
    "category", ["simple_python", "multiple", "parallel", "parallel_multiple", "live_simple", "live_multiple"]
)
def test_the_checker_agrees_with_bfcls_own_on_right_and_wrong_answers(official, category):
    rng, verdicts = random.Random(0), Counter()
    for entry in entries(category):
        if solution := as_task(entry, category)["solution"]:
            calls = [(call.tool, call.kwargs) for call in parse_plan("\n".join(solution))]
            for reply in replies(entry, calls, rng):
                ours = all(milestones(entry["function"], entry["ground_truth"], reply).values())
                assert ours == official(entry, reply, category), (entry["id"], reply)
                verdicts[ours] += 1
    assert min(verdicts[True], verdicts[False]) > 1000


def test_irrelevance_is_solved_by_making_no_call(runner):
    task = Task(**as_task(entries("irrelevance")[2], "irrelevance"))
    call = "distance_calculator.calculate([1.0], [2.0])"
    assert [play(runner, task, plan).success for plan in ('cannot("no")', call)] == [True, False]


def test_a_later_attempt_replaces_the_reply_before_it(runner):
    task = Task(**as_task(entries("simple_python")[2], "simple_python"))
    episode = play(runner, task, "math.hypot(4, 6)", failed(), "math.hypot(4, 5)")
    assert [attempt.success for attempt in episode.attempts] == [False, True]


def test_training_never_sees_a_held_out_function(runner):
    train, dev, test = (
        {function["name"] for task in part for function in task.setup["functions"]}
        for part in (runner.splits.train, runner.splits.dev, runner.splits.test)
    )
    assert not (train & test or train & dev or dev & test)
    tags = Counter(tag for task in runner.splits.test for tag in task.tags)
    assert tags["headline"] >= 300
    assert len(tags) == 8


def test_each_task_sees_its_own_tool_schemas_and_no_others(runner):
    planner, tasks = Scripted("nothing"), runner.splits.train[::40]
    episodes = runner.run(
        [RolloutSpec(task) for task in tasks], {"planner": planner, "critic": Scripted(SOLVED)}
    )
    for task, episode in zip(tasks, episodes, strict=True):
        signatures = episode.turns[0].prompt[0]["content"].split("\n")[2:]
        assert [line.split("(")[0] for line in signatures] == [f["name"] for f in task.setup["functions"]]
