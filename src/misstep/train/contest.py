"""Comparing strategies: each is trained for the same time, then plays the same test tasks."""

import gc
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from misstep.bundle import read_manifest
from misstep.core.episode import Episode, write_episodes
from misstep.core.files import write_text
from misstep.core.plan import solution_plan
from misstep.core.tools import ENDINGS
from misstep.evaluate.checks import Findings
from misstep.evaluate.measures import measure
from misstep.evaluate.rates import paired
from misstep.evaluate.report import write_comparison
from misstep.evaluate.run_folder import VERSION, RunFolder
from misstep.evaluate.suite import Suite
from misstep.train.checkpoints import read_state
from misstep.train.pipeline import training
from misstep.train.workbench import Workbench


def compare(
    entrants: Mapping[str, tuple[Suite, Findings, RunFolder]], seconds: float, out: Path
) -> dict[str, Any] | None:
    """Writes compare.json and report.html. Only the main rank returns the results."""
    played, rows, is_main = {}, {}, True
    for name, (suite, findings, run) in entrants.items():
        bench = Workbench(suite)
        played[name], rows[name] = _enter(bench, findings, run, seconds)
        is_main = bench.ranks.is_main
        del bench
        gc.collect()  # So that two models are never held at once.
    best = max(rows, key=lambda name: rows[name]["success"] or 0)
    results = {
        "version": VERSION,
        "strategies": rows,
        "comparisons": [
            {"arm": name, "baseline": best, **paired(played[name], played[best])}
            for name in rows
            if name != best
        ],
    }
    if is_main:
        write_text(out / "compare.json", json.dumps(results, indent=1))
        write_comparison(out / "report.html", results)
    return results if is_main else None


def _enter(
    bench: Workbench, findings: Findings, run: RunFolder, seconds: float
) -> tuple[list[Episode], dict[str, Any]]:
    if not bench.ranks.on_main(run.bundle.exists):
        with training(bench, findings, run, seconds):
            pass
    bench.load(run.bundle)
    bench.recall(run.bundle)
    manifest, state = read_manifest(run.bundle), read_state(run.checkpoint(run.saved_steps()[-1]))
    jobs = bench.suite.test_jobs(manifest.calibration)
    bench.run(jobs[:1])  # Merging the adapters and the like is done once, and is not a task's time.
    start = time.perf_counter()
    episodes = bench.run(jobs, title=f"test: {run.path.name}")
    spent = time.perf_counter() - start
    bench.ranks.on_main(lambda: write_episodes(run.episodes_file("eval-trained"), episodes))
    return episodes, measure(episodes) | {
        "seconds_per_task": spent / len(jobs),
        "plan_length": _plan_length(episodes),
        "training_seconds": state.warm_start_seconds + state.rl_seconds,
        "rl_steps": state.step,
    }


def _plan_length(episodes: Sequence[Episode]) -> float | None:
    """Steps taken for each step of the written solution, on tasks that were solved."""
    ratios = [
        sum(step.tool not in ENDINGS for step in episode.steps) / written
        for episode in episodes
        if episode.success
        if (written := sum(call.tool not in ENDINGS for call in solution_plan(episode.task)))
    ]
    return fmean(ratios) if ratios else None
