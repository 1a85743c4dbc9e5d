"""Claiming a folder for a run, without ever overwriting another one."""

import glob
import json
import secrets
import time
from contextlib import ExitStack, suppress
from itertools import count
from operator import attrgetter
from pathlib import Path

from filelock import FileLock, Timeout

from misstep.config.reader import config_text, differences
from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.core.files import read_versioned, write_text
from misstep.core.values import as_json
from misstep.data.config_secrets import without_secrets
from misstep.data.run_split import training_hash, write_split
from misstep.data.tasks import Splits
from misstep.run_folder import VERSION, RunFolder
from misstep.types.settings import Format

RUNS = Path("checkpoints")
FREE_ON_RESUME = (
    "output_dir",
    "train.max_steps",
    "train.max_minutes",
    "train.patience",
    "train.teacher_budget",
    "train.save_steps",
    "train.eval_steps",
    "eval.",
    "runtime.",
    "vllm",
    "wandb.",
    "serve.",
)
SETTLED = (
    "format",
    "agent.checklist_first",
    "agent.tool_detail",
    "agent.max_plan_tokens",
    "agent.max_plan_steps",
)
CHANGED_DEFAULTS = (
    *SETTLED,
    "agent.max_result_chars",
    "warm_start.learning_rate",
    "warm_start.critic_examples",
    "train.learning_rate",
    "train.critic_learning_rate",
)
"""A run in the first format keeps the values that these had when it began."""


def kept_settings(run: RunFolder) -> list[str]:
    """Return the overrides with which a run goes on as it began."""
    if not run.config_file.exists() or (config := run.config()).format is not Format.PLAN_V1:
        return []
    return [f"{key}={as_json(attrgetter(key)(config))}" for key in CHANGED_DEFAULTS]


def choose_folder(config: Config, name: str, resume: bool) -> RunFolder:
    """Return the run's folder. This changes nothing, so it can refuse before the model is loaded."""
    if config.output_dir is None:
        if resume:
            return _latest_like(config, name)
        return RunFolder(RUNS / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    run = RunFolder(Path(config.output_dir).expanduser())
    if run.marker.exists():
        if not resume:
            raise UserError(
                f"{run.path} already holds a run. Add --resume to continue it, or set another `output_dir`."
            )
        if changed := _changes(RunFolder.existing(run.path), config):
            raise UserError(
                f"{run.path} was started with other settings: {'; '.join(changed)}. "
                "Put them back to resume, or set another `output_dir` to start anew."
            )
    elif run.path.is_file() or any(not entry.name.startswith(".") for entry in run.path.glob("*")):
        raise UserError(f"{run.path} is not empty, and is not a run. Set `output_dir` to a new folder.")
    return run


def reserve(run: RunFolder) -> RunFolder:
    """Make a new run's folder, under the next free name if another run began in the same second."""
    for number in count(1):
        path = run.path.with_name(f"{run.path.name}-{number}") if number > 1 else run.path
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return RunFolder(path)


def claim(run: RunFolder, config: Config, splits: Splits, held: ExitStack) -> str:
    """Lock the folder for as long as `held` lasts, and return the run's id."""
    tasks = training_hash(splits)
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(FileLock(run.path / ".lock", timeout=0))
    except Timeout:
        raise UserError(f"{run.path} is being trained by another process. Stop it, or wait for it.") from None
    if not run.marker.exists():
        write_text(run.marker, json.dumps({"version": VERSION, "id": secrets.token_hex(6), "tasks": tasks}))
    marker = read_versioned(run.marker, VERSION)
    if marker["tasks"] != tasks and run.saved_steps():
        raise UserError(
            f"The tasks have changed since {run.path} was started. Restore them to resume, or set another "
            "`output_dir` to start anew."
        )
    write_text(run.marker, json.dumps(marker | {"version": VERSION, "tasks": tasks}))
    write_text(
        run.config_file,
        config_text(without_secrets(config).model_copy(update={"output_dir": str(run.path.resolve())})),
    )
    write_split(run, splits)
    return marker["id"]


def _changes(run: RunFolder, config: Config) -> list[str]:
    changed = differences(run.config(), without_secrets(config)) if run.config_file.exists() else {}
    unset = (key for key in CHANGED_DEFAULTS if changed.get(key, (0, 0))[1] is None or key in SETTLED)
    free = (*FREE_ON_RESUME, *(unset if kept_settings(run) else ()))
    return [
        f"`{key}` was {old}, not {new}" for key, (old, new) in changed.items() if not key.startswith(free)
    ]


def _latest_like(config: Config, name: str) -> RunFolder:
    for marker in sorted(RUNS.glob(f"{glob.escape(name)}-[0-9]*/run.json"), reverse=True):
        if not _changes(run := RunFolder.existing(marker.parent), config):
            return run
    raise UserError(
        f"No run under {RUNS}/ has these settings. Name the one to resume with output_dir=FOLDER."
    )
