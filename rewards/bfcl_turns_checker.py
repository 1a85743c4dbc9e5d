"""BFCL's rules for one turn of a conversation, as milestones. A test holds them to BFCL's own checker.

The services must end in the expected state, and every expected result must have been seen by then.
A turn that expects no call passes whatever is done in it, as on the leaderboard: a wrong guess fails only
through the state that the next turn finds. So only whole conversations compare with the leaderboard.
"""

import copy
import json
from collections import Counter
from functools import lru_cache
from typing import Any

from misstep import Task

State = dict[tuple[str, str], Any]


def check(task: Task, env: Any, answer: Any) -> dict[str, bool]:
    turn = len(task.history)
    if not task.setup["expected"][turn]:
        return {"no call is needed": True}
    results, states = _expected(type(env), json.dumps(task.setup), turn)
    seen = Counter(text for texts in env.results for text in texts) if env.results[-1] else Counter()
    met: dict[str, bool] = {}
    for (tool, arguments), result in zip(task.setup["expected"][turn], results, strict=True):
        literals = (str(value) for value in arguments.values() if isinstance(value, str | int | float))
        name = " ".join([tool, *literals])[:60]
        met[f"{name} #{len(met) + 1}" if name in met else name] = seen[result] > 0
        seen[result] -= 1
    # On the way, each attribute may stand as it does at any point of the expected calls.
    allowed = states[-1:] if all(met.values()) else states
    unchanged = all(any(state.get(key) == value for state in allowed) for key, value in _state(env).items())
    return met | {"no other change": unchanged}


@lru_cache(maxsize=256)
def _expected(factory: type, setup: str, turn: int) -> tuple[list[str], list[State]]:
    """The results of a turn's expected calls, and the state before them and after each."""
    env, states = factory(), []
    env.reset(**json.loads(setup))
    for calls in json.loads(setup)["expected"][: turn + 1]:
        env.begin_turn()
        states = [copy.deepcopy(_state(env))]
        for name, arguments in calls:
            env.call_tool(name, arguments)
            states.append(copy.deepcopy(_state(env)))
    return env.results[-1], states


def _state(env: Any) -> State:
    return {
        (name, key): value
        for name, service in env.services.items()
        for key, value in vars(service).items()
        if not key.startswith("_")
    }
