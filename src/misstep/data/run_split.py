"""The split that a run was trained with, kept in its folder so that edits cannot move a task across it."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel, ValidationError

from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.core.files import read_versioned, write_text
from misstep.core.keys import digest
from misstep.data.episode_files import read_episodes
from misstep.data.logs.tasks import opening_keys
from misstep.data.tasks import Splits
from misstep.run_folder import VERSION, RunFolder
from misstep.types.task import Task


class RunSplit(BaseModel):
    version: int = VERSION
    train: list[str] = []
    """These are the training tasks' fingerprints. A run of version 1 has none."""
    dev: list[Task] = []
    test: list[Task] = []

    def trained_on(self, splits: Splits) -> set[str]:
        return set(self.train or (task.fingerprint for task in splits.train))


def training_hash(splits: Splits) -> str:
    return digest([task.model_dump() for task in splits.train])


def write_split(run: RunFolder, splits: Splits) -> None:
    split = RunSplit(train=[task.fingerprint for task in splits.train], dev=splits.dev, test=splits.test)
    write_text(run.split_file, split.model_dump_json())


def read_split(run: RunFolder) -> RunSplit:
    try:
        return RunSplit.model_validate(
            read_versioned(run.split_file, VERSION) if run.split_file.exists() else {}
        )
    except ValidationError:
        raise UserError(f"{run.split_file}: damaged. Restore it from a copy.") from None


def as_trained(run: RunFolder, config: Config, splits: Splits) -> Splits:
    """Return today's tasks, held out as they were for the run."""
    if run.split_file.exists():
        split = read_split(run)
    elif read_versioned(run.marker, VERSION)["tasks"] == training_hash(splits) or config.eval_tasks:
        return splits
    elif (played := run.episodes_file("eval-trained")).exists():
        split = RunSplit(test=[episode.task for episode in read_episodes(played)])
    else:
        raise UserError(
            f"The tasks have changed since {run.path} was trained, and it has no record of its test tasks. "
            "Restore them, or give `eval_tasks` that it was not trained on."
        )
    everything = [*splits.train, *splits.dev, *splits.test]
    today, trained = {task.fingerprint: task for task in everything}, set(split.train)

    def held(named: str | None, now: Sequence[Task], then: Sequence[Task]) -> list[Task]:
        if named:
            return [task for task in now if task.fingerprint not in trained] or list(now)
        # A task that is still there may have had its solution or answer put right.
        return [_today(task, today, f"{run.split_file}, {task.id}") for task in then]

    dev, test = (
        held(config.dev_tasks, splits.dev, split.dev),
        held(config.eval_tasks, splits.test, split.test),
    )
    apart = {task.fingerprint for task in [*dev, *test]} - trained
    pool = [task for task in everything if task.fingerprint in trained] or splits.train
    return replace(splits, train=[task for task in pool if task.fingerprint not in apart], dev=dev, test=test)


def held_as(run: RunFolder, config: Config, splits: Splits) -> Splits:
    """Return today's tasks with the run's dev and test tasks held out, and all the others to train on."""
    then = as_trained(run, config, splits)
    held = [*then.dev, *then.test]
    known = {task.fingerprint for task in held}
    train = [task for task in [*splits.train, *splits.dev, *splits.test] if task.fingerprint not in known]
    openings = {key for task in held for key in opening_keys(task)}
    return replace(then, train=[t for t in train if not (t.is_logged and opening_keys(t)[0] in openings)])


def _today(task: Task, today: dict[str, Task], place: str) -> Task:
    return today.get(task.fingerprint) or task.model_copy(update={"place": place})
