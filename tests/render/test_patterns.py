import asyncio
import re

import pytest

from misstep.agents.spec import RolloutSpec
from misstep.backends.local import LocalPolicy
from misstep.backends.sampler import Sampler
from misstep.render.patterns import plan_pattern
from misstep.types.plan import parse_plan
from misstep.types.protocols import Request
from misstep.types.tools import ENDINGS, Tool
from scenes import RIGHT, SOLVED, Scripted, load_tiny, shop, shop_task

PROPERTIES = {"id": {"type": "integer"}, "speed": {"enum": ["slow", "fast"]}, "tags": {"type": "array"}}
PROMPT = [{"role": "system", "content": "plan"}, {"role": "user", "content": "go"}]
TOOLS = {"a.ship": Tool(name="a.ship", parameters={"properties": PROPERTIES, "required": ["id"]})}


@pytest.mark.parametrize(
    ("call", "allowed"),
    [
        ("a.ship(3)", True),
        ('a.ship(id=$1.ids[0], tags=["x", {"y": 1.5}])', True),
        ('a.ship(3, speed="fast")\n2. answer("sent")', True),
        ("cannot()", True),
        ("a.ship()", False),
        ('a.ship("3")', False),
        ('a.ship(3, speed="quick")', False),
        ("a.ship(3, colour=1)", False),
        ("axship(3)", False),
    ],
)
def test_the_pattern_allows_just_the_calls_that_the_schemas_do(call, allowed):
    assert bool(re.fullmatch(plan_pattern(TOOLS.values()), f"1. {call}")) is allowed


def test_a_random_model_held_to_it_writes_only_valid_calls(tiny):
    policy, prompt = LocalPolicy(Sampler(load_tiny(tiny)), "planner"), PROMPT
    pattern = plan_pattern(TOOLS.values())
    requests = [Request("planner", prompt, 60, 1.0, str(n), None, pattern, strict=True) for n in range(24)]
    turns = asyncio.run(policy.complete(requests))
    calls = [
        call for turn in turns for call in parse_plan(turn.text, cut=turn.cut)[: -1 if turn.cut else None]
    ]
    assert calls
    for call in calls:
        (TOOLS | ENDINGS)[call.tool].bind(call.args, call.kwargs)


def test_only_whole_episodes_are_held_to_it_since_training_needs_the_policys_own_samples():
    planner, runner = Scripted(RIGHT), shop("agent.constrained=true")
    for turns in (None, 1):
        runner.run(
            [RolloutSpec(shop_task(), max_turns=turns)], {"planner": planner, "critic": Scripted(SOLVED)}
        )
    assert [batch[0].strict for batch in planner.batches] == [True, False]
    assert re.fullmatch(planner.batches[0][0].pattern, RIGHT)
