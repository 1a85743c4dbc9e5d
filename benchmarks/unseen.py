"""The shop's test tasks that the quickstart leaves out."""

from pathlib import Path

from misstep.config.reader import read_config
from misstep.data.tasks import first_few, load_splits
from misstep.types.task import Task


def tasks() -> list[Task]:
    config = read_config(Path(__file__).parents[1] / "configs/quickstart.yaml")
    return first_few(load_splits(config).test, None)[config.eval.max_tasks :]
