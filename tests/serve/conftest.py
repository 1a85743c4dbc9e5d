import pytest

import misstep
from endpoint import endpoint
from scenes import SOLVED
from served import librarian, scripted_roles
from talk import Talker


@pytest.fixture
def model():
    with endpoint(librarian) as server:
        yield server


@pytest.fixture
def load(finished_run, model):
    return lambda *overrides: misstep.load(finished_run, *scripted_roles(model), *overrides)


@pytest.fixture
def runtime(load):
    """A native bundle whose planner gives these replies."""

    def made(*replies, reviews=(SOLVED,), overrides=()):
        served = load(
            "format=native", "system=From the bundle.", "agent.checklist_first=false", *overrides
        )._runtime
        served.policies = {"planner": Talker(*replies)} | ({"critic": Talker(*reviews)} if reviews else {})
        return served

    return made
