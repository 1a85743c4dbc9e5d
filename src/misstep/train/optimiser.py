"""The optimiser and learning-rate schedule of both stages."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from misstep.backends.model import Model
from misstep.config.schema import OptimiserName
from misstep.train.schedule import Schedule
from misstep.types.episode import CRITIC, PLANNER

WARMUP_STEPS = 2
DECAY_SHARE = 0.4
MOMENTUM = 0.7
"""Runs are a few dozen steps long, so old gradients must fade quickly."""
TORCH_MUON_STEP = 0.2
"""torch's Muon moves each weight by about this share of its learning rate."""

WARM_START_RATE, RL_RATES = 1.5e-3, {PLANNER: 1e-3, CRITIC: 5e-4}
GRPO_RATE, OUTCOME_RATE = 2e-4, 1e-4
"""These are the rates with no expert samples. GRPO's gradient alone is noisy, and Muon's step as large."""
FULL_RATE_SIZE = 0.125
"""The usual rates suit base weights of this root mean square or more, such as SmolLM2's."""
FULL_RATE_STEPS, LONG_SHARE = 48, 0.3
"""They also suit stages up to this long. Over more steps their noise outweighs their speed."""
Whiten = Mapping[Tensor, Callable[[Tensor], Tensor]]
"""This maps some weights to a change of basis for their rows."""


class Muon(Optimizer):
    """Muon (arXiv 2502.16982) in whitened coordinates. Each weight moves by about the learning rate.

    `torch.optim.Muon` has no place for the change of basis, and works in bf16, which many CPUs emulate.
    """

    def __init__(self, groups: list[dict[str, Any]], whiten: Whiten) -> None:
        super().__init__(groups, {})
        self._whiten = whiten

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                updates = _orthogonal(torch.stack([self._direction(weight) for weight in weights]))
                for weight, update in zip(weights, updates, strict=True):
                    weight.sub_(self._whitened(weight, update), alpha=group["lr"] * max(shape) ** 0.5)

    def _direction(self, weight: Tensor) -> Tensor:
        assert weight.grad is not None
        average = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
        return self._whitened(weight, weight.grad.lerp(average.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM))

    def _whitened(self, weight: Tensor, rows: Tensor) -> Tensor:
        return self._whiten[weight](rows) if weight in self._whiten else rows


def _orthogonal(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by Muon's Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = 3.4445 * matrices + (2.0315 * gram @ gram - 4.775 * gram) @ matrices
    return matrices


def learning_rate(given: float | None, usual: float, model: Model, steps: int) -> float:
    """Return the configured rate or else the usual one, lowered for small weights or for a long stage.

    A Muon step has the same size in every model, and Granite's weights are a sixth the size of SmolLM2's.
    The power is fitted to those two models. Granite's runs were long, so only the lower factor applies.
    """
    if given is not None:
        return given
    matrices = [w for name, w in model.base.named_parameters() if w.dim() == 2 and "lora_" not in name]
    size = median(float(matrix[:64].float().square().mean().sqrt()) for matrix in matrices)
    return usual * min(1.0, (size / FULL_RATE_SIZE) ** 1.5, max(LONG_SHARE, FULL_RATE_STEPS / max(1, steps)))


def optimiser_for(
    model: Model,
    rates: Mapping[str, float],
    whiten: Whiten,
    schedule: Schedule,
    done: int = 0,
    name: OptimiserName = "whitened_muon",
) -> tuple[Optimizer, LambdaLR]:
    """Unfreeze only the adapters in `rates`, and return their optimiser and scheduler.

    The first `done` steps of the schedule are already behind.
    """
    model.base.requires_grad_(False)
    groups: list[dict[str, Any]] = [
        {"params": [parameter.requires_grad_() for parameter in model.parameters(role)], "lr": rate}
        for role, rate in rates.items()
    ]
    optimiser: Optimizer
    if name == "adamw":
        optimiser = torch.optim.AdamW(groups, weight_decay=0)
    elif name == "muon":
        groups = [group | {"lr": group["lr"] / TORCH_MUON_STEP} for group in groups]
        optimiser = torch.optim.Muon(
            groups, weight_decay=0, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw"
        )
    else:
        optimiser = Muon(groups, whiten)

    def factor(since_start: int) -> float:
        step, steps = done + since_start, schedule.steps
        return min(1.0, (step + 1) / WARMUP_STEPS, (steps - step) / (DECAY_SHARE * steps))

    return optimiser, LambdaLR(optimiser, factor)
