"""Comparing strategies: each is trained for the same time, then plays the same test tasks."""

import gc
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from misstep.bundle import read_manifest
from misstep.checks.tasks import Findings
from misstep.core.files import write_text
from misstep.data.episode_files import write_episodes
from misstep.eval.report import write_comparison
from misstep.rollouts.metrics import measure
from misstep.rollouts.rates import paired
from misstep.rollouts.runner import RolloutRunner
from misstep.run_folder import VERSION, RunFolder
from misstep.train.checkpoints import read_state
from misstep.train.context import TrainContext
from misstep.train.pipeline import training
from misstep.types.episode import Episode
from misstep.types.plan import solution_plan
from misstep.types.tools import ENDINGS

Entrant = tuple[RolloutRunner, Findings, RunFolder]


def compare_strategies(
    entrants: Mapping[str, Entrant], seconds: float, out: Path, baseline: str | None = None
) -> dict[str, Any] | None:
    """Train and test each strategy, and write compare.json and report.html.

    Each is compared with `baseline`, or else with the best. Only the main rank returns the results.
    """
    played, rows, is_main = {}, {}, True
    for name, (runner, findings, run) in entrants.items():
        context = TrainContext(runner)
        played[name], rows[name] = _enter(context, findings, run, seconds)
        is_main = context.ranks.is_main
        del context
        gc.collect()  # So that two models are never held at once.
    baseline = baseline or max(rows, key=lambda name: rows[name]["score"] or 0)
    results = {
        "version": VERSION,
        "strategies": rows,
        "comparisons": [
            {"arm": name, "baseline": baseline, **paired(played[name], played[baseline])}
            for name in rows
            if name != baseline
        ],
    }
    if is_main:
        write_text(out / "compare.json", json.dumps(results, indent=1))
        write_comparison(out / "report.html", results)
    return results if is_main else None


def _enter(
    context: TrainContext, findings: Findings, run: RunFolder, seconds: float
) -> tuple[list[Episode], dict[str, Any]]:
    if not context.ranks.on_main(run.bundle.exists):
        with training(context, findings, run, seconds):
            pass
    context.load(run.bundle)
    context.recall(run.bundle)
    manifest, state = read_manifest(run.bundle), read_state(run.checkpoint(run.saved_steps()[-1]))
    specs = context.runner.test_specs(manifest.calibration)
    context.run(specs[:1])  # Merging the adapters and the like is done once, and is not a task's time.
    start = time.perf_counter()
    episodes = context.run(specs, title=f"test: {run.path.name}")
    spent = time.perf_counter() - start
    context.ranks.on_main(lambda: write_episodes(run.episodes_file("eval-trained"), episodes))
    return episodes, measure(episodes) | {
        "seconds_per_task": spent / len(specs),
        "plan_length": _plan_length(episodes),
        "training_seconds": state.warm_start_seconds + state.rl_seconds,
        "rl_steps": state.step,
    }


def _plan_length(episodes: Sequence[Episode]) -> float | None:
    """Return the mean number of steps taken for each step of the written solution, on solved tasks."""
    ratios = [
        sum(step.tool not in ENDINGS for step in episode.steps) / written
        for episode in episodes
        if episode.success
        if (written := sum(call.tool not in ENDINGS for call in solution_plan(episode.task)))
    ]
    return fmean(ratios) if ratios else None
