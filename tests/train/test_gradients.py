import inspect
import math
import random

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from misstep.backends.tree import Tree
from misstep.core.errors import UserError
from misstep.train.gradients import Gradients
from misstep.train.optimiser import optimiser_for
from misstep.train.ranks import Ranks
from misstep.train.schedule import Schedule
from misstep.train.trl_trainers import PRIVATE, Reinforced, Supervised
from misstep.types.sample import Sample
from scenes import DEVICE, cpu_only, load_tiny

pytestmark = pytest.mark.slow

STEPS = Dataset.from_dict({"step": [1]})
END = 0


def rows_for(model, temperature=1.0):
    """Random ids, which no tokenizer would give back. Some end in end-of-text, also the pad token."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(2, 300) for _ in range(count)]

    tools, rows = tokens(30), []
    for prompt in (tools + tokens(5), tools + tokens(11), tools + tokens(8)):
        stem = tokens(4)
        for sample in range(4):
            ids = stem + tokens(rng.randrange(1, 9)) + [END] * (sample % 2)
            rows.append(
                Sample(prompt, ids, [rng.choice([0.0, 1.0, -0.5]) for _ in ids[1:]] + [float(sample % 2)])
            )
    rows.append(Sample(tools, tokens(6), [0.0] * 6))
    found = Gradients(model, Ranks(True), 1e9).logprobs("planner", rows, temperature)
    return [Sample(row.prompt, row.ids, row.weights, own) for row, own in zip(rows, found, strict=True)]


def gradient_of(model, role):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters(role)])


def reinforced(model, temperature=1.0, beta=0.0):
    optimisers = optimiser_for(model, {"planner": 0.01, "critic": 0.01}, {}, Schedule(1))
    return Reinforced(model, STEPS, optimisers, temperature, beta), Gradients(model, Ranks(True), 1e9)


@pytest.mark.parametrize("beta", [0.0, 0.3])
@pytest.mark.parametrize("runtime", [{}, {"tree_tokens": 60}, {"prefix_tree": False, "tree_tokens": 200}])
def test_tree_gradient_matches_stock_trl(tiny, tmp_path, runtime, beta):
    model = load_tiny(tiny, ("planner", "critic", "warm"), **runtime)
    rows = rows_for(model, 0.8)
    trainer, gradients = reinforced(model, 0.8, beta)
    metrics = gradients.reinforced(trainer, "planner", rows, "warm")
    assert metrics["logprob_gap_max"] < 1e-4

    twin = load_tiny(tiny, ("planner", "critic", "warm"))
    arguments = GRPOConfig(tmp_path, use_cpu=DEVICE == "cpu", bf16=False, temperature=0.8, report_to="none")
    prompts = Dataset.from_dict({"prompt": ["p"] * 8})
    stock = GRPOTrainer(twin.peft, lambda **_: [], arguments, prompts, processing_class=twin.chat.tokenizer)
    stock.beta = beta

    def padded(values, side="right"):
        return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, values)], True, END, side).to(DEVICE)

    inputs = {
        "prompt_ids": padded([row.prompt for row in rows], "left"),
        "prompt_mask": padded([[1] * len(row.prompt) for row in rows], "left"),
        "completion_ids": padded([row.ids for row in rows]),
        "completion_mask": padded([[1] * len(row.ids) for row in rows]),
        "advantages": padded([row.weights for row in rows]),
        "num_items_in_batch": torch.tensor(sum(len(row.ids) for row in rows)),
    }
    whole = [
        torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1) for part in ("ids", "mask")
    ]
    twin.peft.set_adapter("warm")
    with torch.no_grad():
        reference = stock._get_per_token_logps_and_entropies(twin.peft, *whole, inputs["advantages"].shape[1])
    twin.peft.set_adapter("planner")
    loss = stock.compute_loss(twin.peft.eval(), inputs | {"ref_per_token_logps": reference[0]})
    loss.backward()
    expected = gradient_of(twin, "planner")
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert (gradient_of(model, "planner") - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_the_warm_starts_gradient_matches_the_models_own_loss(tiny, dtype, tolerance):
    model, twin = load_tiny(tiny, tree_tokens=60, dtype=dtype), load_tiny(tiny)
    rows = [Sample(row.prompt, row.ids, [1.0] * len(row.ids)) for row in rows_for(model)]
    trainer = Supervised(model, STEPS, optimiser_for(model, {"critic": 0.01}, {}, Schedule(1)))
    Gradients(model, Ranks(True), 1e9).supervised(trainer, "critic", rows)
    twin.peft.set_adapter("critic")
    for row in rows:
        labels = torch.tensor([[-100] * len(row.prompt) + row.ids], device=DEVICE)
        loss = twin.peft(input_ids=torch.tensor([row.tokens], device=DEVICE), labels=labels).loss
        (loss * len(row.ids) / sum(len(row.ids) for row in rows)).backward()
    expected = gradient_of(twin, "critic")
    assert (gradient_of(model, "critic") - expected).norm() < tolerance * expected.norm()


def test_training_one_adapter_leaves_the_other_bit_identical(tiny):
    model = load_tiny(tiny)
    rows = rows_for(model)
    before = {role: [p.clone() for p in model.parameters(role)] for role in ("planner", "critic")}
    trainer, gradients = reinforced(model)

    def gradient(_):
        gradients.reinforced(trainer, "critic", rows[-1:], "critic")  # A flat group.
        return gradients.reinforced(trainer, "planner", rows, "planner")["loss"]

    trainer.run(gradient, lambda: None)
    assert all(map(torch.equal, before["critic"], model.parameters("critic")))
    assert not any(map(torch.equal, before["planner"], model.parameters("planner")))


def test_loading_or_using_an_adapter_thaws_and_freezes_nothing(tiny, tmp_path):
    model = load_tiny(tiny)
    optimiser_for(model, {"critic": 0.01}, {}, Schedule(1))
    model.save_adapter("planner", tmp_path)
    model.load_adapter("planner", tmp_path)
    model.load_adapter("copy", tmp_path)
    for adapter in ("copy", None):
        with model.using(adapter):
            pass
    trainable = {id(parameter) for parameter in model.base.parameters() if parameter.requires_grad}
    assert trainable == set(map(id, model.parameters("critic")))
    assert all(map(torch.equal, model.parameters("planner"), model.parameters("copy")))


def test_stale_sampler_logprobs_show_as_a_gap(tiny):
    model = load_tiny(tiny)
    stale = [Sample(r.prompt, r.ids, r.weights, [p - 0.5 for p in r.logprobs]) for r in rows_for(model)]
    trainer, gradients = reinforced(model)
    assert gradients.reinforced(trainer, "planner", stale, "critic")["logprob_gap"] == pytest.approx(
        0.5, abs=1e-3
    )


@pytest.mark.parametrize(("gap", "weight"), [(0.5, math.exp(0.5)), (-0.5, math.exp(-0.5)), (3.0, 2.0)])
def test_another_engines_samples_are_weighted_by_the_ratio_of_probabilities_up_to_a_limit(tiny, gap, weight):
    def gradient(gap, corrected):
        model = load_tiny(tiny)
        rows = [Sample(r.prompt, r.ids, r.weights, [p - gap for p in r.logprobs]) for r in rows_for(model)]
        trainer, gradients = reinforced(model)
        if corrected:
            trainer.correct_for_sampler()
        assert gradients.reinforced(trainer, "planner", rows, "critic")["logprob_gap"] == pytest.approx(
            abs(gap), abs=1e-3
        )
        return gradient_of(model, "planner")

    expected = weight * gradient(0.0, corrected=False)
    assert (gradient(gap, corrected=True) - expected).norm() < 1e-3 * expected.norm()


def short_of_memory(model, monkeypatch, room):
    """A tree with more tokens than that fails late in its backward pass, with some gradient added."""
    hidden = model.hidden

    def limited(tree):
        sizes.append(len(tree))
        return hidden(tree)

    def check(_):
        if sizes[-1] > room:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    sizes = []
    monkeypatch.setattr(model, "hidden", limited)
    model.parameters("planner")[0].register_hook(check)


def test_running_out_of_memory_splits_the_batch_and_gives_the_same_gradient(tiny, monkeypatch, caplog):
    found = []
    for room in (1000, 60):
        model = load_tiny(tiny)
        trainer, gradients = reinforced(model)
        short_of_memory(model, monkeypatch, room)
        gradients.reinforced(trainer, "planner", rows_for(model), "critic")
        found.append(gradient_of(model, "planner"))
    assert (found[1] - found[0]).norm() < 1e-4 * found[0].norm()
    assert f"`runtime.tree_tokens` is now {model.tree_tokens}" in caplog.text


def test_a_text_that_does_not_fit_alone_names_the_settings_to_change(tiny, monkeypatch):
    model = load_tiny(tiny)
    trainer, gradients = reinforced(model)
    short_of_memory(model, monkeypatch, 10)
    with pytest.raises(UserError, match=r"runtime\.activation_checkpointing=true.*runtime\.max_context"):
        gradients.reinforced(trainer, "planner", rows_for(model), "critic")


def episodes():
    """Two long tool lists that start alike. Under each are groups whose episodes share their first turn."""
    rng, rows = random.Random(0), []

    def tokens(count):
        return [rng.randrange(2, 300) for _ in range(count)]

    def turn(prompt):
        rows.append(Sample(prompt, tokens(9), [rng.choice([1.0, 0.5]) for _ in range(9)]))
        return rows[-1].tokens

    system = tokens(40)
    for tools in (system + tokens(500), system + tokens(560)):
        for _ in range(2):
            first = turn(tools + tokens(15))
            for turns in (1, 2, 4):
                text = first
                for _ in range(turns):
                    text = turn(text + tokens(20))
    return rows


@pytest.mark.parametrize(
    "runtime",
    [{}, {"tree_tokens": 100}, {"tree_tokens": 1}, {"tree_tokens": 100, "activation_checkpointing": True}],
)
@pytest.mark.parametrize("beta", [None, 0.3])
def test_long_episodes_compute_each_distinct_token_once_and_give_the_unshared_gradient(tiny, runtime, beta):
    def gradient(**runtime):
        model, counts = load_tiny(tiny, **runtime), []
        model.base.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: counts.append(ids[0].numel())
        )
        trainer, gradients = reinforced(model, 0.8, beta or 0.0)
        if beta:
            gradients.reinforced(trainer, "planner", rows, "critic")
        else:
            supervised = Supervised(model, STEPS, optimiser_for(model, {"planner": 0.01}, {}, Schedule(1)))
            gradients.supervised(supervised, "planner", rows)
        return gradient_of(model, "planner"), sum(counts)

    rows, distinct = episodes(), Tree()
    for row in rows:
        distinct.add(row.tokens[:-1])
    (shared, computed), (unshared, _) = gradient(**runtime), gradient(prefix_tree=False)
    if DEVICE == "cpu":  # A GPU reads a shared prefix again in each piece.
        assert computed == len(distinct) * (2 if beta else 1)  # The reference adapter reads them too.
    assert (shared - unshared).norm() < 1e-4 * unshared.norm()


@cpu_only
def test_running_out_of_memory_below_a_shared_prefix_gives_the_same_gradient(tiny, monkeypatch):
    results = []
    for room in (2000, 150):
        model = load_tiny(tiny)
        trainer, gradients = reinforced(model)
        short_of_memory(model, monkeypatch, room)
        gradients.reinforced(trainer, "planner", episodes(), "critic")
        results.append(gradient_of(model, "planner"))
    assert model.tree_tokens < 1024
    assert (results[1] - results[0]).norm() < 1e-4 * results[0].norm()


@pytest.mark.parametrize("name", PRIVATE)
def test_trl_still_has_the_private_methods_that_are_overridden(name):
    parameters = list(inspect.signature(getattr(GRPOTrainer, name)).parameters)
    assert parameters[: len(PRIVATE[name])] == PRIVATE[name]


def test_rows_that_were_not_sampled_get_the_supervised_gradient(tiny):
    model, twin = load_tiny(tiny), load_tiny(tiny)
    rows = [Sample(row.prompt, row.ids, [1.0] * len(row.ids)) for row in rows_for(model)]
    trainer, gradients = reinforced(model)
    assert "logprob_gap" not in gradients.reinforced(trainer, "planner", rows, "critic")
    supervised = Supervised(twin, STEPS, optimiser_for(twin, {"planner": 0.01}, {}, Schedule(1)))
    Gradients(twin, Ranks(True), 1e9).supervised(supervised, "planner", rows)
    expected = gradient_of(twin, "planner")
    assert (gradient_of(model, "planner") - expected).norm() < 1e-4 * expected.norm()
