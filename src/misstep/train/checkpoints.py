"""Checkpoints. One appears whole or not at all, so a kill or a full disk leaves the one before intact."""

import io
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field
from torch.optim import Optimizer

from misstep.algorithms.curriculum import Curriculum
from misstep.algorithms.solution_search import Found
from misstep.backends.formats import untrained_config
from misstep.backends.model import Model
from misstep.bundle import MEMORY, Manifest, fill_bundle, thresholds_of
from misstep.core.errors import UserError
from misstep.core.files import new_folder, read_versioned
from misstep.rollouts.runner import RolloutRunner
from misstep.run_folder import RunFolder
from misstep.types.calibration import UNCALIBRATED, Calibration
from misstep.types.episode import CRITIC, PLANNER
from misstep.types.settings import ReviewTime, planner_alone
from misstep.types.tools import Tool

VERSION = 1
STATE, OPTIMISER = "state.json", "optimiser.pt"


class State(BaseModel):
    """A run carries this from step to step, besides tensors. Randomness is keyed, so it has no state."""

    version: int = VERSION
    step: int = 0
    critic_step: int | None = None
    """The bundle takes its critic from this step, where that is not the planner's."""
    base_weights: str = ""
    metric_lines: int = 0
    dev_success: dict[int, float] = {}
    """This holds the mean score on dev tasks, by step."""
    base_dev_success: float | None = None
    without_critic: list[int] = []
    """At these steps the critic did not help on dev tasks, so `dev_success` is the planner's alone."""
    reviews_before: list[int] = []
    """At these steps, reviewing each change first did better on dev tasks than only reviewing afterwards."""
    calibrations: dict[int, Calibration] = {}
    """The critic's confidence is calibrated at each step where dev tasks were measured."""
    rewards: dict[int, float] = {}
    """This holds the mean reward of each step's first attempts."""
    streaks: dict[str, int] = {}
    """For each sign of trouble, this counts the steps in a row that have shown it."""
    curriculum: Curriculum = Field(default_factory=Curriculum)
    found: dict[str, Found] = {}
    """These are the successes found so far for tasks with no solution, by the task's fingerprint."""
    warm_start_seconds: float = 0.0
    rl_seconds: float = 0.0

    def calibration_at(self, step: int) -> Calibration:
        return self.calibrations.get(step, UNCALIBRATED)

    def has_stalled(self, patience: int | None) -> bool:
        """Return whether each of the last `patience` dev measurements failed to beat the best before them."""
        scores = [self.dev_success[step] for step in sorted(self.dev_success)]
        if not patience or len(scores) <= patience:
            return False
        return max(scores[-patience:]) <= max(scores[:-patience])

    @property
    def base_is_best(self) -> bool:
        return (self.base_dev_success or 0.0) > max(self.dev_success.values(), default=1.0)

    @property
    def best_step(self) -> int:
        """Return the step that did best on dev tasks, the later one on a tie."""
        return max(self.dev_success, key=lambda step: (self.dev_success[step], step), default=self.step)


def save_checkpoint(
    folder: Path, model: Model, runner: RolloutRunner, state: State, optimiser: Optimizer | None
) -> None:
    with new_folder(folder) as partial:
        for role in runner.local:
            model.save_adapter(role, partial / role)
        if runner.memory is not None:
            runner.memory.save(partial / MEMORY)
        if optimiser:
            torch.save(optimiser.state_dict()["state"], moments := io.BytesIO())
            (partial / OPTIMISER).write_bytes(moments.getbuffer())  # So that a full disk is an OSError.
        (partial / STATE).write_text(state.model_dump_json(indent=1), encoding="utf-8")


def publish(model: Model, runner: RolloutRunner, run: RunFolder, state: State, tools: list[Tool]) -> None:
    """Make the run's bundle from its best checkpoint or, if that did better on dev tasks, the base model."""
    step, calibration = state.best_step, state.calibrations.get(state.best_step)
    config = untrained_config(runner.config) if state.base_is_best else runner.config
    systems = {task.system or config.system for task in runner.splits.train}
    without_critic = step in state.without_critic and not state.base_is_best
    review = config.agent.review
    if review == ReviewTime.AUTO:
        review = ReviewTime.BEFORE if step in state.reviews_before else ReviewTime.AFTER
    manifest = Manifest(
        model=model.name,
        revision=model.revision,
        base_weights=model.fingerprint,
        format=config.format,
        system=systems.pop() if len(systems) == 1 else config.system,
        strategy=planner_alone(config.format) if without_critic else config.strategy,
        agent=config.agent.model_copy(update={"review": review}),
        roles=list(runner.local),
        tools=tools,
        thresholds=thresholds_of(calibration) if calibration else {},
        weights=calibration.weights if calibration else {},
        step=step,
        critic_step=state.critic_step,
        untrained=state.base_is_best,
        without_critic=without_critic,
        reviews_changes=config.agent.review != ReviewTime.AFTER and CRITIC in runner.local,
    )
    with new_folder(run.bundle) as partial:
        fill_bundle(partial, manifest, run.checkpoint(step))
        if state.critic_step:
            shutil.copytree(run.checkpoint(state.critic_step) / CRITIC, partial / CRITIC, dirs_exist_ok=True)
        if manifest.untrained:
            model.reset_adapter(PLANNER, config.seed)
            model.save_adapter(PLANNER, partial / PLANNER)


def read_state(folder: Path) -> State:
    return State.model_validate(read_versioned(folder / STATE, VERSION))


def restore_optimiser(folder: Path, optimiser: Optimizer) -> None:
    try:
        moments: Any = torch.load(folder / OPTIMISER, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        raise UserError(
            f"{folder / OPTIMISER}: missing or damaged. Delete {folder} to resume from the checkpoint before."
        ) from None
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
