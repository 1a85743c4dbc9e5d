import pytest

import misstep
from endpoint import endpoint
from served import librarian, scripted_roles


@pytest.fixture
def model():
    with endpoint(librarian) as server:
        yield server


@pytest.fixture
def load(finished_run, model):
    return lambda *overrides: misstep.load(finished_run, *scripted_roles(model), *overrides)
