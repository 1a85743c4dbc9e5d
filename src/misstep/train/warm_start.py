"""The supervised warm start: the planner, then the critic, which may learn from the planner's attempts."""

import time
from collections.abc import Sequence
from functools import partial
from statistics import fmean, median
from typing import Any

import psutil
from datasets import Dataset

from misstep.algorithms.examples import Unit
from misstep.algorithms.rehearsal import Rehearsal, spread
from misstep.algorithms.sft_dataset import SftDataset, in_batches
from misstep.algorithms.solution_search import Found
from misstep.algorithms.targets import encode
from misstep.checks.sizing import epochs_for, expected_seconds, reviews_for
from misstep.train.context import TrainContext
from misstep.train.gradients import Gradients
from misstep.train.optimiser import WARM_START_RATE, learning_rate, optimiser_for
from misstep.train.schedule import Schedule
from misstep.train.tracking import Tracker
from misstep.train.trl_trainers import Supervised
from misstep.types.episode import CRITIC, PLANNER

TIMED_BATCHES = 4


def warm_start(context: TrainContext, tracker: Tracker, forecasts: bool = False) -> dict[str, Found]:
    """Teach each role, and return the successes that were found on the way, for tasks with no solution."""
    settings, local = context.config.warm_start, context.runner.local
    mistakes = context.logged_mistakes
    dataset = SftDataset(context.examples, mistakes)
    epochs = epochs_for(len(dataset.solved)) if settings.epochs is None else settings.epochs
    for weight, whitener in context.whiten.items():  # Random in the coordinates that it is trained in.
        weight.data.copy_(whitener(weight.data))
    rehearsal = Rehearsal(context.examples, settings.rehearsal_examples)
    if PLANNER in local:
        plans = context.ranks.on_main(
            lambda: spread(dataset.for_planner(epochs, settings.repair_examples), rehearsal.for_planner())
        )
        teach(context, tracker, PLANNER, plans, forecasts)
    found: dict[str, Found] = {}
    if CRITIC not in local:
        return found
    units = dataset.for_critic(
        reviews_for(context.config, len(dataset.solved)),
        settings.checklist_examples,
        partial(context.run_agreed, title="planner's attempts"),
        found,
        context.teacher,
    )
    # Both roles must read the same requests off a goal, so the critic starts from what the planner knows.
    if PLANNER in local:
        context.model.copy_adapter(PLANNER, CRITIC)
    teach(context, tracker, CRITIC, context.ranks.on_main(lambda: spread(units, rehearsal.for_critic())))
    return context.ranks.on_main(lambda: found)


def teach(
    context: TrainContext, tracker: Tracker, role: str, units: Sequence[Unit], forecasts: bool = False
) -> None:
    model, settings = context.model, context.config.warm_start
    size = settings.batch_size if role == PLANNER else settings.critic_batch_size
    encoded = (
        [encode(e, model.chat, settings.deciding_weight) for e in batch] for batch in in_batches(units, size)
    )
    batches = [[row for row in batch if len(row.tokens) <= model.context] for batch in encoded]
    if too_long := sum(map(len, units)) - sum(map(len, batches)):
        tracker.alert("Examples left out", f"{too_long} of the {role}'s do not fit in the model's context.")
    key = "max_plan_tokens" if role == PLANNER else "max_reflection_tokens"
    longest = max((len(row.ids) for batch in batches for row in batch), default=0)
    if longest > getattr(context.config.agent, key):
        context.progress.say(f"Warning: the {role} is taught up to {longest} tokens, above `agent.{key}`.")
    if not (batches := [batch for batch in batches if batch]):
        return

    rate = learning_rate(settings.learning_rate, WARM_START_RATE, model, len(batches))
    optimiser, schedule = optimiser_for(
        model, {role: rate}, context.whiten, Schedule(len(batches)), name=context.config.train.optimiser
    )
    trainer = Supervised(
        model, Dataset.from_dict({"step": range(1, len(batches) + 1)}), (optimiser, schedule)
    )
    gradients = Gradients(model, context.ranks, context.config.train.max_grad_norm)
    paces: list[float] = []
    with context.progress.bar(f"warm start: {role}", len(batches)) as advance:

        def gradient(inputs: dict[str, Any]) -> float:
            batch, start = batches[inputs["step"] - 1], time.perf_counter()
            metrics = {
                "loss": gradients.supervised(trainer, role, batch),
                "grad_norm": gradients.finish(role),
            }
            metrics["tokens_per_second"] = sum(len(row.tokens) for row in batch) / (
                time.perf_counter() - start
            )
            paces.append((time.perf_counter() - start) / len(batch))
            if forecasts and len(paces) == min(TIMED_BATCHES, len(batches)):
                _forecast(context, sum(map(len, batches)), fmean(map(len, units)), median(paces))
            tracker.log(f"warm_start_{role}", inputs["step"], metrics)
            advance(f"loss {metrics['loss']:.3f}")
            return metrics["loss"]

        trainer.run(gradient, model.drop_merged)


def _forecast(context: TrainContext, examples: int, turns: float, pace: float) -> None:
    runner = context.runner
    seconds = expected_seconds(runner.config, runner.splits, runner.local, examples, turns, pace)
    seconds += time.time() - psutil.Process().create_time()
    context.progress.say(
        f"Expected time: roughly {max(1, round(seconds / 60))} min, with {context.config.train.max_steps} RL "
        "steps and the evaluation."
    )
