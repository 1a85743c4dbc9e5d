"""Controls that need training of their own. Each gets as much time as the run's training took."""

import shutil
import time

from misstep.config.schema import Train
from misstep.run_folder import RunFolder
from misstep.train.checkpoints import State, publish, read_state
from misstep.train.context import WARM, TrainContext
from misstep.train.dev_tasks import with_last_critic
from misstep.train.rl import Reinforcement
from misstep.train.schedule import Deadline
from misstep.train.tracking import Tracker
from misstep.train.warm_start import warm_start
from misstep.types.episode import PLANNER
from misstep.types.settings import planner_alone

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
        config.strategy = planner_alone(config.format)
    else:  # It keeps the tasks, the samples and expert iteration, and loses only the policy gradient.
        config.train.credit = "none"
        config.train.lesson_weight = config.train.lesson_weight or Train().lesson_weight
    runner = context.runner.with_agent(config)
    context = TrainContext(runner, context.engine)
    _ = context.logged_mistakes  # A control learns from the same stored episodes.
    context.hire_teacher(run)  # And from the same teacher, as far as the budget still goes.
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
    else:
        context.load(run.checkpoint(0), WARM)
    rl.train(Deadline(seconds, context.ranks))
    tracker.close(failed=False)
    chosen = with_last_critic(context, folder, state)
    context.ranks.on_main(lambda: publish(context.model, runner, folder, chosen, []))
    return folder
