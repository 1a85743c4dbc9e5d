import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from misstep import Task
from misstep.rewards import places
from misstep.rewards.leaves import leaves
from scenes import play, runner_for


class Tickets:
    def reset(self):
        self.rows = [{"name": name, "owner": "nobody", "state": "open"} for name in "abcde"]
        self.lamps = [0, 0, 0]

    def drop(self, name: str):
        """Delete a ticket."""
        self.rows = [row for row in self.rows if row["name"] != name]

    def add(self, name: str, at: int = 99):
        """Open a ticket."""
        self.rows.insert(at, {"name": name, "owner": "nobody", "state": "open"})

    def assign(self, name: str, owner: str):
        """Hand a ticket over."""
        next(row for row in self.rows if row["name"] == name)["owner"] = owner

    def light(self, lamp: int):
        """Switch a lamp on."""
        self.lamps[lamp] = 1


def calls(text):
    def call(tool, *values):
        return f"{tool}({', '.join(v if v.isdigit() else repr(v) for v in values)})"

    return "\n".join(call(*part.split()) for part in text.split(", "))


def graded(solution, plan, checker=None):
    task = Task(goal=solution, solution=calls(solution))
    return play(runner_for(Tickets, checker=checker), task, calls(plan))


@pytest.mark.parametrize(
    ("solution", "plan", "unmet", "outcomes"),
    [
        ("drop d, drop b", "drop b", "drop d", "progress"),
        ("drop d, drop b", "drop a", "drop d, drop b, no other change", "harmful"),
        ("drop b, drop d", "drop d, drop a", "drop b, no other change", "progress harmful"),
        ("add x, add y", "add y", "add x", "progress"),
        ("add x", "add z, add x", "no other change", "harmful progress"),
        ("assign d Ana", "drop a, assign d Ana", "no other change", "harmful progress"),
        ("drop a, assign d Ana", "assign d Ana", "drop a", "progress"),
        ("drop a, add x", "add x", "drop a", "progress"),
        ("drop a", "assign a Ana", "drop a, no other change", "harmful"),
        ("light 1", "light 0", "light 1, no other change", "harmful"),
        ("add x 0", "add x 3", "add x 0, no other change", "harmful"),
    ],
)
def test_an_item_that_comes_or_goes_does_not_change_the_others_labels(solution, plan, unmet, outcomes):
    episode = graded(solution, plan)
    assert ", ".join(name for name, met in episode.attempts[0].milestones.items() if not met) == unmet
    assert " ".join(step.outcome for step in episode.steps) == outcomes


def test_order_still_decides_success_unless_a_checker_says_otherwise():
    def in_any_order(task, env, answer):
        return {"x", "y"} <= {row["name"] for row in env.rows}

    assert not graded("add x, add y", "add y, add x").success
    assert graded("add x, add y", "add y, add x", in_any_order).success
    assert graded("drop d, drop b", "drop b, drop d").success


def test_too_many_changed_items_count_as_new(monkeypatch):
    rows = [{"id": n, "kind": "row", "seen": False} for n in range(4)]
    states = [leaves(rows), leaves([row | {"seen": True} for row in rows[1:]])]
    assert places.Places(states).states[1][1, "seen"] is True
    monkeypatch.setattr(places, "MOST_PAIRS", 11)
    assert places.Places(states).states[1][4, "id"] == 1


VALUES = st.recursive(
    st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(VALUES, min_size=1, max_size=4), VALUES)
def test_placing_a_state_loses_and_invents_no_value(known, state):
    def contents(state):
        return sorted(
            repr(([part for part in path if isinstance(part, str)], v)) for path, v in state.items()
        )

    assert contents(places.Places([*map(leaves, known)]).of(leaves(state))) == contents(leaves(state))
