"""A whole run: warm start, RL, bundle, evaluation and report."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from misstep.core.errors import UserError
from misstep.core.keys import digest
from misstep.evaluate.checks import Findings
from misstep.evaluate.run_folder import RunFolder
from misstep.evaluate.suite import Suite
from misstep.train.arms import evaluate
from misstep.train.checkpoints import State, publish, read_state
from misstep.train.claims import claim
from misstep.train.horizon import Deadline, Horizon
from misstep.train.rl import Reinforcement
from misstep.train.tracking import Tracker
from misstep.train.warm_start import warm_start
from misstep.train.workbench import WARM, Workbench


def train(suite: Suite, findings: Findings, run: RunFolder) -> tuple[RunFolder, dict[str, Any]] | None:
    """Train from the run's last checkpoint, or from the start. Only the main rank returns the results."""
    bench = Workbench(suite)
    run = bench.ranks.on_main(lambda: run)
    with training(bench, findings, run) as tracker:
        results = evaluate(bench, run)
        tracker.summarise(results)
    return (run, results) if bench.ranks.is_main else None


@contextmanager
def training(
    bench: Workbench, findings: Findings, run: RunFolder, seconds: float | None = None
) -> Iterator[Tracker]:
    """Train as far as the bundle, and hold the run's lock. `seconds` takes the place of `train.max_steps`."""
    suite, model, ranks = bench.suite, bench.model, bench.ranks
    config, splits = suite.config, suite.splits
    for role in suite.local:
        model.add_adapter(role, config.lora, config.seed)
    bench.serve(suite.local)  # So that a server that cannot take them fails before any training.
    with ExitStack() as held:
        tasks = digest([task.model_dump() for task in splits.train])
        run_id = ranks.on_main(lambda: claim(run, config, tasks, held))
        if not all(ranks.gather([run.marker.exists()])):
            raise UserError(
                f"Some machines cannot see {run.path}. Set `output_dir` to a folder that all share."
            )
        saved = ranks.on_main(run.saved_steps)
        state = read_state(run.checkpoint(saved[-1])) if saved else State()
        if not seconds and state.step > config.train.max_steps:
            raise UserError(f"{run.path} is already at step {state.step}. Raise `train.max_steps` to go on.")
        for warning in findings.warnings:
            bench.progress.say(f"Warning: {warning}")
        bench.progress.say(
            f"{f'Resuming at step {state.step}' if saved else 'Training'} in {run.path} ({model.hardware}): "
            f"{splits}"
        )
        tracker = Tracker(run, run_id, config, ranks, bench.progress, keep=state.metric_lines)
        held.push(lambda error, *_: tracker.close(failed=error is not None))

        rl = Reinforcement(bench, run, tracker, state)
        if not saved:
            start = time.perf_counter()
            warm_start(bench, tracker, forecasts=seconds is None)
            state.warm_start_seconds = time.perf_counter() - start
            rl.checkpoint(None, measured=bool(seconds or config.train.max_steps))
        bench.load(run.checkpoint(0), WARM)
        bench.load(run.checkpoint(state.step))
        bench.recall(run.checkpoint(state.step))
        if seconds is None:
            rl.train(Horizon(config.train.max_steps))
        elif (left := ranks.on_main(lambda: seconds - state.warm_start_seconds - state.rl_seconds)) > 0:
            rl.train(Deadline(left, ranks))

        ranks.on_main(lambda: publish(model, suite, run, state, list(findings.tools.values())))
        yield tracker
