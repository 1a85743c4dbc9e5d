"""A whole run: warm start, RL, bundle, evaluation and report."""

import time
from contextlib import ExitStack
from typing import Any

from misstep.core.errors import UserError
from misstep.core.keys import digest
from misstep.evaluate.checks import Findings
from misstep.evaluate.run_folder import RunFolder
from misstep.evaluate.suite import Suite
from misstep.train.arms import evaluate
from misstep.train.checkpoints import State, publish, read_state
from misstep.train.claims import claim
from misstep.train.horizon import Horizon
from misstep.train.rl import Reinforcement
from misstep.train.tracking import Tracker
from misstep.train.warm_start import warm_start
from misstep.train.workbench import WARM, Workbench


def train(suite: Suite, findings: Findings, run: RunFolder) -> tuple[RunFolder, dict[str, Any]] | None:
    """Train from the run's last checkpoint, or from the start. Only the main rank returns the results."""
    bench, config, splits = Workbench(suite), suite.config, suite.splits
    model, ranks = bench.model, bench.ranks
    run = ranks.on_main(lambda: run)
    for role in suite.roles:
        model.add_adapter(role, config.lora, config.seed)
    bench.serve(suite.roles)  # So that a server that cannot take them fails before any training.
    with ExitStack() as held:
        tasks = digest([task.model_dump() for task in splits.train])
        run_id = ranks.on_main(lambda: claim(run, config, tasks, held))
        if not all(ranks.gather([run.marker.exists()])):
            raise UserError(
                f"Some machines cannot see {run.path}. Set `output_dir` to a folder that all share."
            )
        saved = ranks.on_main(run.saved_steps)
        state = read_state(run.checkpoint(saved[-1])) if saved else State()
        if state.step > config.train.max_steps:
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
            warm_start(bench, tracker)
            state.warm_start_seconds = time.perf_counter() - start
            rl.checkpoint(None, measured=config.train.max_steps > 0)
        for role in suite.roles:
            model.load_adapter(WARM[role], run.checkpoint(0) / role)
            model.load_adapter(role, run.checkpoint(state.step) / role)
        rl.train(Horizon(config.train.max_steps))

        ranks.on_main(lambda: publish(model, suite, run, state, list(findings.tools.values())))
        results = evaluate(bench, run)
        tracker.summarise(results)
    return (run, results) if ranks.is_main else None
