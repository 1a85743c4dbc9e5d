from types import SimpleNamespace

import pytest
import torch

from misstep.train.context import TrainContext
from misstep.train.optimiser import MOMENTUM, Muon, learning_rate, optimiser_for
from misstep.train.schedule import Schedule
from misstep.train.whitening import Whitener, whiteners
from scenes import load_tiny, shop


@pytest.mark.parametrize("shape", [(4, 40), (40, 4)])
def test_without_whitening_it_steps_as_torchs_muon_does(shape):
    torch.manual_seed(0)
    ours, theirs = torch.zeros(shape, requires_grad=True), torch.zeros(shape, requires_grad=True)
    stock = torch.optim.Muon([theirs], 0.1 / 0.2, 0.0, MOMENTUM, adjust_lr_fn="match_rms_adamw")
    optimisers = Muon([{"params": [ours], "lr": 0.1}], {}), stock
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()  # torch's own works in bf16.


def test_a_zero_gradient_moves_nothing():
    weight = torch.ones(4, 8, requires_grad=True)
    weight.grad = torch.zeros(4, 8)
    Muon([{"params": [weight], "lr": 0.1}], {}).step()
    assert weight.eq(1).all()


def test_whitening_takes_a_dominant_direction_down_and_keeps_the_total_variance():
    torch.manual_seed(0)
    inputs = torch.randn(500, 32)
    inputs[:, 0] += 20
    before = torch.nn.functional.normalize(inputs)
    after = Whitener.of(inputs)(before)
    assert before[:, 0].square().mean() > 0.9
    assert after[:, 0].square().mean() < 0.5
    assert after.square().sum().item() == pytest.approx(len(inputs), rel=1e-3)


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_whiteners_fit_their_layers_and_depend_on_neither_the_adapter_nor_the_random_state(tiny, prefix_tree):
    model, texts = load_tiny(tiny, prefix_tree=prefix_tree), [[5, 6, 7, 8], [5, 6, 9, 10, 11]]
    first = whiteners(model, "planner", texts)
    torch.rand(3)
    second = whiteners(model, "critic", texts)
    for layer, one, other in zip(model.layers("planner"), first, second, strict=True):
        rows = layer.lora_A["planner"].weight.cpu()
        assert torch.equal(one(rows), other(rows))


def test_each_optimiser_is_its_own_and_takes_a_first_step_of_about_the_same_size(tiny):
    sizes = {}
    for name in ("whitened_muon", "muon", "adamw"):
        model = load_tiny(tiny)
        optimiser, _ = optimiser_for(model, {"planner": 0.01}, {}, Schedule(8), name=name)
        weight = model.parameters("planner")[0]
        before, weight.grad = weight.detach().clone(), torch.randn_like(weight)
        optimiser.step()
        sizes[type(optimiser)] = (weight - before).square().mean().sqrt().item()
    assert sizes == pytest.approx(dict.fromkeys([Muon, torch.optim.Muon, torch.optim.AdamW], 0.005), rel=0.35)


def test_grpo_alone_takes_smaller_steps_unless_a_rate_is_set(tiny):
    def rate(*settings):
        return TrainContext(shop(f"model={tiny}", *settings)).rl_rates["planner"]

    alone = "train.lesson_weight=0"
    assert rate(alone, "train.credit=outcome") < rate(alone) < rate() / 4
    assert rate(alone, "train.learning_rate=0.01") == 0.01


@pytest.mark.parametrize(
    ("size", "steps", "share"),
    [(0.2, 0, 1), (0.2, 48, 1), (0.2, 96, 0.5), (0.2, 5000, 0.3), (0.125 / 4, 96, 0.125)],
)
def test_a_default_rate_is_lowered_for_a_long_stage_or_for_small_weights(size, steps, share):
    model = SimpleNamespace(base=torch.nn.Linear(4, 4).requires_grad_(False))
    model.base.weight.fill_(size)
    assert learning_rate(None, 0.01, model, steps) == pytest.approx(0.01 * share)
    assert learning_rate(0.02, 0.01, model, steps) == 0.02
