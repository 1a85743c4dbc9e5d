import importlib
import sys
import tomllib

import pytest

from misstep import UserError
from misstep.core.extras import EXTRAS, explaining_extras, require
from scenes import ROOT


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_names_an_install_command_that_exists(extra, monkeypatch):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extra in declared and extra in declared["all"][0]
    require(extra)
    monkeypatch.setitem(sys.modules, module := EXTRAS[extra][1][0], None)
    command = rf'pip install "\.\[{extra}\]"'
    with pytest.raises(UserError, match=command):
        require(extra)
    with pytest.raises(UserError, match=command), explaining_extras():
        importlib.import_module(module)


def test_any_other_failed_import_is_left_as_it_is():
    with pytest.raises(ModuleNotFoundError), explaining_extras():
        importlib.import_module("no_such_module")
