import json
from types import SimpleNamespace

import pytest
import wandb

from misstep import UserError
from misstep.config.reader import override
from misstep.config.schema import Config
from misstep.data.config_secrets import check_whole, without_secrets
from misstep.run_folder import RunFolder
from misstep.train.progress import Progress
from misstep.train.run_lock import reserve
from misstep.train.tracking import Tracker
from scenes import RIGHT, play, shop, shop_task

SECRET = "s3cr3t-Pa55"
CONFIG = Config(
    model="m",
    env="mcp",
    tasks="t",
    system="Our refund policy.",
    serve={"jobs": f"redis://:{SECRET}@cache:6379/0"},
    mcp={"command": ["server", "--api-key", SECRET]},
)


@pytest.fixture
def tracked(tmp_path, monkeypatch):
    """Starts a tracker over a wandb that records what it is given. Its service has `next_step - 1` lines."""

    def start(*overrides, keep=0, next_step=0):
        def init(**given):
            start.given, start.logged = given, []
            log = lambda values, step: start.logged.append((step, values))  # noqa: E731
            return SimpleNamespace(
                log=log, define_metric=lambda *a, **k: None, url="", dir=".", step=next_step
            )

        monkeypatch.setattr(wandb, "init", init)
        ranks = SimpleNamespace(is_main=True, size=1)
        return Tracker(RunFolder(tmp_path), "id", override(CONFIG, overrides), ranks, Progress(), keep)

    return start


def test_wandb_is_online_only_when_asked_whether_or_not_there_is_a_key(tracked, monkeypatch):
    tracked("wandb.mode=online")
    assert tracked.given["mode"] == "online"
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    tracked()
    assert tracked.given["mode"] == "offline"


def test_no_text_goes_to_wandb_unless_asked_for_and_then_no_secret(tracked):
    task = shop_task().model_copy(update={"goal": f"My password is {SECRET}, add a mug."})
    episodes = [play(shop(), task, RIGHT)]
    tracked().log("rl", 1, {"success": 1}, episodes)
    assert tracked.logged == [(1, {"rl/step": 1, "rl/success": 1})]
    assert not any(text in json.dumps(tracked.given["config"]) for text in (SECRET, "refund", "cache:"))
    tracked("wandb.episodes=true").log("rl", 1, {}, episodes)
    assert tracked.logged[0][1]["rl/episodes"].data[0][0] == "My password is [secret1], add a mug."


@pytest.mark.parametrize(("mode", "next_step", "sent"), [("offline", 0, [1, 2, 3]), ("online", 2, [2, 3])])
def test_a_resumed_run_gives_wandb_each_line_that_it_lacks(tracked, mode, next_step, sent):
    tracker = tracked()
    for step in (1, 2, 3):
        tracker.log("rl", step, {})
    tracked(f"wandb.mode={mode}", keep=2, next_step=next_step).log("rl", 3, {})
    assert [values["rl/step"] for _, values in tracked.logged] == sent


def test_a_stored_config_holds_no_secret_and_asks_for_it_again():
    stored = without_secrets(CONFIG)
    assert SECRET not in stored.model_dump_json() and stored.serve.jobs.endswith("@cache:6379/0")
    with pytest.raises(UserError, match=r"`mcp\.command` held a secret"):
        check_whole(stored, "mcp")
    for value in (f"[KEY={SECRET}]", f"{{KEY: {SECRET}}}"):
        with pytest.raises(UserError, match="the name of an environment variable") as raised:
            override(CONFIG, [f"mcp.env={value}"])
        assert SECRET not in str(raised.value)


def test_runs_begun_in_one_second_get_a_folder_each(tmp_path):
    assert len({reserve(RunFolder(tmp_path / "run")).path for _ in range(3)}) == 3
