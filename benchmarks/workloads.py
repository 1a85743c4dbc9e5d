"""What every side of a benchmark is given: one planner, the same tasks, and plain GRPO."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from misstep.agents.spec import scripted
from misstep.checks import tasks as checks
from misstep.config.reader import read_config
from misstep.config.schema import Train
from misstep.core.files import new_folder
from misstep.core.keys import digest, keyed_random
from misstep.rollouts.runner import RolloutRunner
from misstep.run_folder import RunFolder
from misstep.train.context import TrainContext
from misstep.train.tracking import Tracker
from misstep.train.warm_start import warm_start
from misstep.types.episode import PLANNER, Prompt
from misstep.types.task import Task

ROOT = Path(__file__).resolve().parent.parent
CONFIGS = {"shop": "quickstart.yaml", "bfcl": "bfcl-repair.yaml", "workbench": "workbench.yaml"}
SOLUTIONS = 48
"""The warm start takes no more than this many."""
PLAIN_GRPO = (
    "train.credit=outcome",
    "train.lesson_weight=0",
    "train.critic_groups=0",
    "train.resamples=0",
)
DEFAULTS = (
    "strategy=reflect",
    *(
        f"train.{key}={Train.model_fields[key].default}"
        for key in ("resamples", "critic_groups", "failure_lessons")
    ),
)
"""These undo what a recipe turns off, so that the critic and expert iteration are timed too."""
STEPS = (
    "train.tasks_per_step=6",
    "train.num_generations=8",
    "train.learning_rate=1e-6",  # So that every side keeps sampling from the same policy.
    "train.max_steps=100000",
    "train.save_steps=100000",
    "train.kl_steps=100000",
    "wandb.mode=disabled",
)
REAL_SIZE = (
    "strategy=react",
    "agent.tool_detail=full",
    "agent.max_turns=5",
    "agent.review=after",
    "train.max_minutes=null",
    "train.critic_learning_rate=null",
    "warm_start.episodes=[]",
    "train.tasks_per_step=3",  # Stock TRL takes about ten minutes for each.
)


@dataclass(frozen=True)
class Workload:
    name: str
    overrides: tuple[str, ...] = ()
    algorithm: tuple[str, ...] = PLAIN_GRPO

    @property
    def is_real_size(self) -> bool:
        """Every task is offered all the tools, and the model calls them in its own format, untrained."""
        return self.name == "workbench"

    def runner(self) -> RolloutRunner:
        overrides = [
            *STEPS,
            *(REAL_SIZE if self.is_real_size else ["strategy=plan_solve"]),
            *self.algorithm,
            *self.overrides,
        ]
        runner = RolloutRunner(read_config(ROOT / "configs" / CONFIGS[self.name], overrides))
        for task in runner.splits.train if self.is_real_size else ():
            task.tools = None
        checks.check(runner)
        return runner

    @property
    def adapter(self) -> Path:
        config = read_config(ROOT / "configs" / CONFIGS[self.name], self.overrides)
        settings = config.model_dump(include={"model", "lora", "warm_start", "agent", "seed"})
        return ROOT / "checkpoints" / "bench" / f"{self.name}-{digest(settings)}"

    def warm_start(self) -> None:
        """The config's own, for the planner alone. It is kept for the next time."""
        runner = self.runner()
        context = TrainContext(runner)
        config = runner.config
        if not self.is_real_size and len(context.examples.solved) > SOLUTIONS:
            context.examples.solved = keyed_random("bench").sample(context.examples.solved, SOLUTIONS)
            config.warm_start.repair_examples, config.warm_start.epochs = 0, 2
        context.model.add_adapter(PLANNER, config.lora, config.seed)
        if self.is_real_size:  # A new adapter's second half is zero, and so is its first half's gradient.
            for layer in context.model.layers(PLANNER):
                layer.lora_B[PLANNER].weight.normal_(std=1e-4)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                folder = RunFolder(Path(scratch))
                warm_start(context, Tracker(folder, "bench", config, context.ranks, context.progress, 0))
        with new_folder(self.adapter) as folder:
            context.model.save_adapter(PLANNER, folder)


def tasks_at(runner: RolloutRunner, step: int) -> list[Task]:
    return keyed_random("bench", step).sample(runner.splits.train, runner.config.train.tasks_per_step)


def prompts_for(runner: RolloutRunner, tasks: list[Task]) -> list[Prompt]:
    return [episode.turns[0].prompt for episode in runner.run([scripted(task, "") for task in tasks], {})]
