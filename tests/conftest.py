import json
import os

import pytest
from hypothesis import settings

import scenes
from misstep.cli.main import main

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def no_wandb_account(tmp_path_factory):
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_MODE"):
        os.environ.pop(name, None)
    os.environ["NETRC"] = str(tmp_path_factory.mktemp("home") / "netrc")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return scenes.write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_with_tools(tmp_path_factory):
    return scenes.write_tiny_model(tmp_path_factory.mktemp("tools"), template=scenes.TOOL_TEMPLATE)


@pytest.fixture
def project(tmp_path, tiny):
    return scenes.write_project(tmp_path / "project", tiny)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, tiny, no_wandb_account):
    """Shared between tests, so copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished")
    config = scenes.write_project(folder, tiny)
    assert main(["train", str(config), f"output_dir={folder / 'run'}", "wandb.mode=auto"]) == 0
    return folder / "run"


@pytest.fixture
def cli(capsys):
    """Runs a command with --json, and returns what it printed, with `error` if it failed."""

    def run(*words):
        capsys.readouterr()
        code = main([*map(str, words), "--json"])
        printed = capsys.readouterr()
        data, run.stderr = json.loads(printed.out), printed.err
        assert code == ("error" in data)
        return data

    return run
