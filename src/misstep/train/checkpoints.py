"""Checkpoints. One appears whole or not at all, so a kill or a full disk leaves the one before intact."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch.optim import Optimizer

from misstep.backends.model import Model
from misstep.core.errors import UserError
from misstep.core.files import new_folder, read_versioned

VERSION = 1
STATE, OPTIMISER = "state.json", "optimiser.pt"


class State(BaseModel):
    """All that a run carries from step to step, besides tensors. Randomness is keyed, so it has no state."""

    version: int = VERSION
    step: int = 0
    metric_lines: int = 0
    dev_success: dict[int, float] = {}
    flat_steps: int = 0
    """Steps in a row on which every group was flat."""
    broken_steps: int = 0
    """Steps in a row on which most episodes were left out."""

    @property
    def best_step(self) -> int:
        """The step that did best on dev tasks, the later one on a tie."""
        return max(self.dev_success, key=lambda step: (self.dev_success[step], step), default=self.step)


def save_checkpoint(
    folder: Path, model: Model, roles: Sequence[str], state: State, optimiser: Optimizer | None
) -> None:
    with new_folder(folder) as partial:
        for role in roles:
            model.save_adapter(role, partial / role)
        if optimiser:
            torch.save(optimiser.state_dict()["state"], moments := io.BytesIO())
            (partial / OPTIMISER).write_bytes(moments.getbuffer())  # So that a full disk is an OSError.
        (partial / STATE).write_text(state.model_dump_json(indent=1), encoding="utf-8")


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
