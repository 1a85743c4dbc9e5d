"""The optimiser and learning-rate schedule of both stages."""

from collections.abc import Mapping

from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from misstep.backends.model import Model

WARMUP_STEPS = 2
DECAY_SHARE = 0.4


def optimiser_for(
    model: Model, rates: Mapping[str, float], steps: int, done: int = 0
) -> tuple[AdamW, LambdaLR]:
    """Thaws the adapters in `rates`, and no others. `done` steps of the schedule are already behind."""
    model.base.requires_grad_(False)
    groups = [
        {"params": [parameter.requires_grad_() for parameter in model.parameters(role)], "lr": rate}
        for role, rate in rates.items()
    ]
    # Runs are short, so the second moment must forget quickly.
    optimiser = AdamW(groups, betas=(0.9, 0.99), weight_decay=0.0, fused=True)

    def factor(since_start: int) -> float:
        step = done + since_start
        return min(1.0, (step + 1) / WARMUP_STEPS, (steps - step) / (DECAY_SHARE * steps))

    return optimiser, LambdaLR(optimiser, factor)
