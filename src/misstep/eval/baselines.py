"""Controls that need training of their own. Each gets as much time as the run's training took."""

import shutil
import time
from itertools import chain
from typing import Any

from datasets import Dataset

from misstep.algorithms.targets import Example, encode
from misstep.core.keys import keyed_random
from misstep.run_folder import RunFolder
from misstep.train.checkpoints import State, publish, read_state
from misstep.train.context import WARM, TrainContext
from misstep.train.gradients import Gradients
from misstep.train.optimiser import optimiser_for
from misstep.train.rl import Reinforcement
from misstep.train.schedule import Deadline
from misstep.train.tracking import Tracker
from misstep.train.trl_trainers import Supervised
from misstep.train.warm_start import warm_start
from misstep.types.episode import CRITIC, PLANNER
from misstep.types.settings import Format

NO_CRITIC, SUPERVISED_ONLY = "no_critic", "supervised_only"


def trained_baseline(context: TrainContext, run: RunFolder, name: str) -> RunFolder:
    """Return a control's folder, with a bundle. It is trained once, and anew if that was cut short.

    Training it overwrites the model's adapters.
    """
    last = context.ranks.on_main(lambda: read_state(run.checkpoint(run.saved_steps()[-1])))
    folder = run.control(name, last.step)
    if context.ranks.on_main(folder.bundle.exists):
        return folder
    context.ranks.on_main(lambda: shutil.rmtree(folder.path, ignore_errors=True))
    config = context.config.model_copy(deep=True)
    config.wandb.mode, config.train.save_steps = "disabled", 10**9
    if name == NO_CRITIC:
        config.strategy = "react" if config.format is Format.NATIVE else "plan_solve"
    runner = context.runner.with_agent(config)
    context = TrainContext(runner, context.engine)
    _ = context.logged_mistakes  # A control learns from the same stored episodes.
    seconds = last.rl_seconds + (last.warm_start_seconds if name == NO_CRITIC else 0)
    context.progress.say(
        f"Training the control `{name}` for {seconds / 60:.1f} minutes, as long as the run took"
    )
    state, tracker = State(), Tracker(folder, name, config, context.ranks, context.progress, keep=0)
    rl, start = Reinforcement(context, folder, tracker, state), time.perf_counter()
    context.load(run.checkpoint(0))
    context.recall(run.checkpoint(0))
    if name == NO_CRITIC:
        context.model.reset_adapter(PLANNER, config.seed)
        warm_start(context, tracker)
        seconds -= time.perf_counter() - start
    rl.checkpoint(None, measured=True)
    if name == NO_CRITIC:
        context.model.load_adapter(WARM[PLANNER], folder.checkpoint(0) / PLANNER)
        rl.train(Deadline(seconds, context.ranks))
    elif context.examples.solved:
        _drill(context, tracker, state, seconds)
        rl.checkpoint(None, measured=True)
    tracker.close(failed=False)
    context.ranks.on_main(lambda: publish(context.model, runner, folder, state, []))
    return folder


def _drill(context: TrainContext, tracker: Tracker, state: State, seconds: float) -> None:
    """Go on from the warm start with the given solutions, broken in new ways at each step."""
    model, settings = context.model, context.config.train
    whiten, deadline = context.whiten, Deadline(seconds, context.ranks)
    optimiser = optimiser_for(model, context.rl_rates, whiten, deadline)
    trainer = Supervised(model, Dataset.from_dict({"step": range(1, deadline.at_most + 1)}), optimiser)
    gradients = Gradients(model, context.ranks, settings.max_grad_norm)

    def gradient(inputs: dict[str, Any]) -> float:
        examples, losses = context.ranks.on_main(lambda: _examples(context, inputs["step"])), {}
        for role in context.runner.local:
            rows = [encode(e, model.chat, context.config.warm_start.deciding_weight) for e in examples[role]]
            if rows := [row for row in rows if len(row.tokens) <= model.context]:
                losses[f"{role}/loss"] = gradients.supervised(trainer, role, rows)
                gradients.finish(role)
        tracker.log("supervised", inputs["step"], losses)
        return 0.0

    def after_step() -> bool:
        model.drop_merged()
        state.step += 1
        deadline.after(state.step)
        advance()
        return state.step >= deadline.steps

    with deadline.bar(context.progress, SUPERVISED_ONLY, 0) as advance:
        trainer.run(gradient, after_step)


def _examples(context: TrainContext, step: int) -> dict[str, list[Example]]:
    examples, settings = context.examples, context.config.train
    tasks = keyed_random(examples.seed, "drill", step).choices(examples.solved, k=settings.tasks_per_step)
    keys = [f"drill {step}/{index}" for index in range(settings.failure_lessons)]
    failures = [(task, examples.broken(task, key), key) for task, key in zip(tasks, keys, strict=False)]
    planner = [*map(examples.plan, tasks), *(examples.repair(task, failed) for task, failed, _ in failures)]
    critic = [examples.checklist(task) + examples.pair(task, failed, key) for task, failed, key in failures]
    return {PLANNER: list(chain(*planner)), CRITIC: list(chain(*critic))}
