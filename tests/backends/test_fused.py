import pytest
import torch

from misstep.backends import fused, packed
from misstep.backends.completions import Completion
from misstep.backends.logprobs import token_logprobs
from misstep.backends.sampler import Sampler
from misstep.config.schema import Lora
from misstep.train.whitening import whiteners
from scenes import load_tiny, write_tiny_model

TEXTS = [[*range(5, 45), *range(start, start + 20)] for start in (50, 100, 150)]
MULTIPLIERS = {
    "logits_scaling": 3.0,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.263,
    "attention_multiplier": 0.2,
}
DENSE = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 48,
    "position_embedding_type": "rope",
    "mamba_n_heads": 8,
}
SETTINGS = {"Granite": MULTIPLIERS, "GraniteMoeHybrid": MULTIPLIERS | DENSE}


def with_uneven_weights(model, targets="all-linear"):
    """Fresh norms are all ones and fresh biases all zeros, which would hide a mistake in either."""
    model.add_adapter("planner", Lora(r=4, alpha=12, target_modules=targets), seed=0)
    for name, parameter in model.base.named_parameters():
        if parameter.dim() == 1 or "lora_" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def plain(model, text, start):
    logits = model.peft(input_ids=torch.tensor([text])).logits[0, start - 1 : -1].float()
    return logits.log_softmax(-1).gather(1, torch.tensor(text[start:])[:, None])[:, 0]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize("targets", ["all-linear", ["k_proj", "up_proj", "input_linear"]])
@pytest.mark.parametrize("architecture", ["Llama", "Qwen2", "Qwen3", "Granite", "GraniteMoeHybrid"])
def test_fused_layers_match_transformers(tmp_path, monkeypatch, architecture, targets, dtype, tolerance):
    if not packed.can_pack(torch.zeros(1, dtype=getattr(torch, dtype))):
        for module in (fused, packed):
            monkeypatch.setattr(module, "can_pack", lambda _: True)
        monkeypatch.setattr(packed, "_pack", lambda weight: weight)
        monkeypatch.setattr(packed, "_multiply", torch.nn.functional.linear)
    name = write_tiny_model(tmp_path, architecture, initializer_range=0.1, **SETTINGS.get(architecture, {}))
    model = with_uneven_weights(load_tiny(name, (), dtype=dtype), targets)
    parameters, unfused = [own.requires_grad_() for own in model.parameters("planner")], []

    def gradient(logprobs):
        return torch.cat([part.flatten() for part in torch.autograd.grad(logprobs.sum(), parameters)])

    model.base.get_decoder().layers[0].self_attn.register_forward_hook(lambda *_: unfused.append(1))
    Sampler(model).sample("planner", completions := [Completion(text, 6, 1.0, str(text)) for text in TEXTS])
    with model.using("planner"):
        found = token_logprobs(model, TEXTS, [range(20, 60)] * 3)
        ours = gradient(found)
    assert not unfused

    expected = torch.cat([plain(model, text, 20) for text in TEXTS])
    assert (found - expected).abs().max() < tolerance
    assert (ours - gradient(expected)).norm() < tolerance * ours.norm()
    for completion in completions:
        assert completion.logprobs == pytest.approx(
            plain(model, completion.prompt + completion.ids, 60).tolist(), abs=tolerance
        )


def test_a_layer_that_computes_something_else_is_not_fused(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fused, "LAYERS", ("GemmaDecoderLayer",))  # Its norms add 1 to their weights.
    model = with_uneven_weights(load_tiny(write_tiny_model(tmp_path, "Gemma", hidden_act="silu"), ()))
    assert model.uses_tree
    assert "cannot use fused layers" in caplog.text
    with model.using("planner"):
        found = token_logprobs(model, TEXTS[:1], [range(20, 60)])
    torch.testing.assert_close(found, plain(model, TEXTS[0], 20), atol=1e-4, rtol=0)


def test_each_of_granites_adapted_layers_gets_a_whitener_of_its_inputs_width(tmp_path):
    model = load_tiny(write_tiny_model(tmp_path, "GraniteMoeHybrid", **SETTINGS["GraniteMoeHybrid"]))
    widths = [len(whitener.directions) for whitener in whiteners(model, "planner", TEXTS)]
    assert widths == [layer.in_features for layer in model.layers("planner")]
    assert sorted(widths) == [32] * 10 + [48] * 2


def test_many_rows_in_bf16_skip_the_packed_weights_and_give_the_same_products(monkeypatch):
    monkeypatch.setattr(packed, "prefers_mkl", lambda: True)
    weight, bias, rows = (torch.randn(shape).bfloat16() for shape in [(8, 16), (8,), (600, 16)])
    linear, inputs = packed.PackedLinear(lambda: weight, bias), rows.requires_grad_()
    (output := linear(inputs)).sum().backward()
    torch.testing.assert_close(output, torch.nn.functional.linear(rows, weight, bias))
    torch.testing.assert_close(inputs.grad, weight.sum(dim=0).expand(600, -1))
