"""A run's training: the warm start, RL and the bundle."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from misstep.checks.tasks import Findings
from misstep.core.errors import UserError
from misstep.run_folder import RunFolder
from misstep.train.checkpoints import State, publish, read_state
from misstep.train.context import WARM, TrainContext
from misstep.train.dev_tasks import measure_base, with_last_critic
from misstep.train.rl import Reinforcement
from misstep.train.run_lock import claim
from misstep.train.schedule import MOST_STEPS, Deadline, Schedule
from misstep.train.tracking import Tracker
from misstep.train.warm_start import warm_start
from misstep.types.episode import PLANNER
from misstep.types.settings import ReviewTime


@contextmanager
def training(
    context: TrainContext, findings: Findings, run: RunFolder, seconds: float | None = None
) -> Iterator[Tracker]:
    """Train as far as the bundle, and hold the run's lock. `seconds` takes the place of `train.max_steps`."""
    runner, model, ranks = context.runner, context.model, context.ranks
    config, splits = runner.config, runner.splits
    for role in runner.local:
        model.add_adapter(role, config.lora, config.seed)
    context.serve(runner.local)  # So that a server that cannot take them fails before any training.
    with ExitStack() as held:
        run_id = ranks.on_main(lambda: claim(run, config, splits, held))
        if not all(ranks.gather([run.marker.exists()])):
            raise UserError(
                f"Some machines cannot see {run.path}. Set `output_dir` to a folder that all share."
            )
        saved = ranks.on_main(run.saved_steps)
        state = read_state(run.checkpoint(saved[-1])) if saved else State()
        model.check_same(state.base_weights, run.path)
        state.base_weights = model.fingerprint
        if not seconds and state.step > config.train.max_steps:
            raise UserError(f"{run.path} is already at step {state.step}. Raise `train.max_steps` to go on.")
        for warning in findings.warnings:
            context.progress.say(f"Warning: {warning}")
        context.progress.say(
            f"{f'Resuming at step {state.step}' if saved else 'Training'} in {run.path} ({model.hardware}): "
            f"{splits}"
        )
        tracker = Tracker(run, run_id, config, ranks, context.progress, keep=state.metric_lines)
        held.push(lambda error, *_: tracker.close(failed=error is not None))

        context.hire_teacher(run)
        rl = Reinforcement(context, run, tracker, state)
        if not saved:
            start = time.perf_counter()
            state.found = warm_start(context, tracker, forecasts=seconds is None)
            state.curriculum.defer(filter(context.examples.is_logged, context.examples.solved))
            state.warm_start_seconds = time.perf_counter() - start
            rl.checkpoint(None, measured=True)
        may_drop_critic = config.agent.review != ReviewTime.BEFORE  # The base model would run without one.
        if seconds is None and PLANNER in runner.local and may_drop_critic and state.base_dev_success is None:
            measure_base(context, state)
        context.load(run.checkpoint(0), WARM)
        context.load(run.checkpoint(state.step))
        context.recall(run.checkpoint(state.step))
        steps = MOST_STEPS if seconds else config.train.max_steps
        if not (budget := seconds or 60 * (config.train.max_minutes or 0)):
            rl.train(Schedule(steps))
        elif (left := ranks.on_main(lambda: budget - state.warm_start_seconds - state.rl_seconds)) > 0:
            rl.train(Deadline(left, ranks, steps))

        chosen = with_last_critic(context, run, state)
        ranks.on_main(lambda: publish(model, runner, run, chosen, list(findings.tools.values())))
        yield tracker
