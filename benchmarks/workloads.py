"""What every side of a benchmark is given: one warm-started planner, the same tasks, and plain GRPO."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from misstep.config.reader import read_config
from misstep.core.episode import PLANNER, Messages
from misstep.core.files import new_folder
from misstep.core.keys import digest, keyed_random
from misstep.core.task import Task
from misstep.evaluate import checks
from misstep.evaluate.run_folder import RunFolder
from misstep.evaluate.suite import Suite
from misstep.rollouts.job import scripted
from misstep.train.tracking import Tracker
from misstep.train.warm_start import warm_start
from misstep.train.workbench import Workbench

ROOT = Path(__file__).resolve().parent.parent
CONFIGS = {"shop": "quickstart.yaml", "bfcl": "bfcl-repair.yaml"}
SOLUTIONS = 48
"""The warm start takes no more than this many."""
PLAIN_GRPO = (
    "strategy=plan_solve",
    "train.credit=outcome",
    "train.lesson_weight=0",
    "train.critic_groups=0",
    "train.resamples=0",
    "train.tasks_per_step=6",
    "train.num_generations=8",
    "train.learning_rate=1e-6",  # So that every side keeps sampling from the same policy.
    "train.max_steps=100000",
    "train.save_steps=100000",
    "train.kl_steps=100000",
    "wandb.mode=disabled",
)


@dataclass(frozen=True)
class Workload:
    name: str
    overrides: tuple[str, ...] = ()

    def suite(self) -> Suite:
        suite = Suite(read_config(ROOT / "configs" / CONFIGS[self.name], [*PLAIN_GRPO, *self.overrides]))
        checks.check(suite)
        return suite

    @property
    def adapter(self) -> Path:
        config = read_config(ROOT / "configs" / CONFIGS[self.name], self.overrides)
        settings = config.model_dump(include={"model", "lora", "warm_start", "agent", "seed"})
        return ROOT / "checkpoints" / "bench" / f"{self.name}-{digest(settings)}"

    def warm_start(self) -> None:
        """The config's own, for the planner alone. It is kept for the next time."""
        suite = self.suite()
        bench = Workbench(suite)
        config = suite.config
        if len(bench.examples.solved) > SOLUTIONS:
            bench.examples.solved = keyed_random("bench").sample(bench.examples.solved, SOLUTIONS)
            config.warm_start.repair_examples, config.warm_start.epochs = 0, 2
        bench.model.add_adapter(PLANNER, config.lora, config.seed)
        with tempfile.TemporaryDirectory() as scratch:
            warm_start(
                bench, Tracker(RunFolder(Path(scratch)), "bench", config, bench.ranks, bench.progress, 0)
            )
        with new_folder(self.adapter) as folder:
            bench.model.save_adapter(PLANNER, folder)


def tasks_at(suite: Suite, step: int) -> list[Task]:
    return keyed_random("bench", step).sample(suite.splits.train, suite.config.train.tasks_per_step)


def prompts_for(suite: Suite, tasks: list[Task]) -> list[Messages]:
    return [episode.turns[0].prompt for episode in suite.run([scripted(task, "") for task in tasks], {})]
