import re

import pytest

from misstep.config.reader import config_text, read_config
from misstep.config.schema import Config
from misstep.core.errors import UserError
from scenes import ROOT

THREE_LINES = "model: m\nenv: tools.py:Library\ntasks: tasks.jsonl\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "c.yaml").write_text(THREE_LINES)
    return tmp_path / "c.yaml"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("sed: 1", "c.yaml:4: unknown key `sed`. Did you mean `seed`?"),
        ("train:\n  max_step: 1", "c.yaml:5: unknown key `train.max_step`. Did you mean `max_steps`?"),
        ("max_steps: 1", "Did you mean `train.max_steps`?"),
        (
            "train:\n  max_steps: lots",
            "c.yaml:5: `train.max_steps` is 'lots'. Input should be a valid integer",
        ),
        (
            "rewards:\n  mine: {wieght: 1}",
            "c.yaml:5: unknown key `rewards.mine.wieght`. Did you mean `weight`?",
        ),
        ("train: 3", "c.yaml:4: `train` is a section"),
        ("model: again", "c.yaml:4: `model` is already set at"),
        ("train:\n\tmax_steps: 1", "c.yaml:5: not valid YAML"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_fix(file, extra, message):
    file.write_text(THREE_LINES + extra)
    with pytest.raises(UserError, match=re.escape(message)):
        read_config(file)


def test_overrides_are_typed_and_blamed_when_wrong(file):
    config = read_config(file, ["train.learning_rate=1e-4", "rewards.format=0", "output_dir=007"])
    assert (config.train.learning_rate, config.rewards["format"].weight, config.output_dir) == (
        1e-4,
        0,
        "007",
    )
    with pytest.raises(UserError, match=r"override `train\.max_steps=-1`"):
        read_config(file, ["train.max_steps=-1"])


def test_paths_follow_the_config_and_survive_a_move_to_the_run_folder(file, tmp_path):
    config = read_config(file)
    assert (config.env, config.model) == (f"{tmp_path}/tools.py:Library", "m")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text(config_text(config))
    assert read_config(tmp_path / "run/config.yaml") == config


def test_every_key_is_documented():
    documented = (ROOT / "docs/config.md").read_text()
    for name, value in Config(model="", env="", tasks="").model_dump().items():
        for key in [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]:
            assert f"`{key}`" in documented
