"""Runs that go on from one warm start, so that they differ only in RL."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from workloads import ROOT

from misstep.checks import tasks as checks
from misstep.cli.commands import sized_runner
from misstep.core.keys import digest
from misstep.eval.compare import Entrant
from misstep.run_folder import RunFolder
from misstep.train.context import TrainContext
from misstep.train.pipeline import training

PLANNER_ALONE = ("strategy=plan_solve", "eval.max_dev_tasks=0")


def warm_start(config: Path, overrides: Sequence[str]) -> Entrant:
    """Train the warm start under checkpoints/bench, unless it is there. Branches go beside it."""
    name = digest(config.read_text(encoding="utf-8"), overrides)
    folder = ROOT / "checkpoints" / "bench" / f"branches-{name}" / "warm_start"
    runner = sized_runner(config, [*overrides, "train.max_steps=0"])
    findings, run = checks.check(runner), RunFolder(folder)
    if not run.bundle.exists():
        with training(TrainContext(runner), findings, run):
            pass
    return runner, findings, run


def branch(warm: RunFolder, config: Path, overrides: Sequence[str], name: str) -> Entrant:
    run, runner = RunFolder(warm.path.with_name(name)), sized_runner(config, overrides)
    if not run.saved_steps():
        shutil.copytree(warm.checkpoint(0), run.checkpoint(0))
        shutil.copy(warm.metrics_file, run.metrics_file)
    return runner, checks.check(runner), run
