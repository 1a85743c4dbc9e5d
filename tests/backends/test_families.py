"""Each family that people pick, with tiny random weights, against transformers' own logits."""

import random

import pytest
import torch
import transformers

from misstep.backends import ngram_speculation, stand_ins
from misstep.backends.completions import Completion
from misstep.backends.logprobs import token_logprobs
from misstep.backends.sampler import Sampler
from misstep.train.whitening import whiteners
from scenes import DEVICE, cpu_only, load_tiny, write_tiny_model

GRANITE = {"num_local_experts": 0, "shared_intermediate_size": 48, "logits_scaling": 3.0, "mamba_n_heads": 8}
MAMBA = {"mamba_d_state": 8, "mamba_chunk_size": 16, "position_embedding_type": "nope"}
GEMMA = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
DELTA = {f"linear_{key}": 8 for key in ("key_head_dim", "value_head_dim")}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
ON_THE_TREE = {
    "Granite 4": ("GraniteMoeHybrid", GRANITE | {"layer_types": ["attention"] * 2}),
    "Qwen 2.5": ("Qwen2", {}),
    "Qwen 3": ("Qwen3", {}),
    "Llama 3": ("Llama", {}),
    "SmolLM3": ("SmolLM3", {"no_rope_layer_interval": 2}),
    "Gemma 3 1B": ("Gemma3Text", GEMMA),
    "Gemma 3 4B": ("Gemma3Text", GEMMA),
    "Mistral": ("Mistral", {"sliding_window": 8}),
}
RECURRENT = {
    "Granite 4 H": ("GraniteMoeHybrid", GRANITE | MAMBA | {"layer_types": ["mamba", "attention"]}),
    "Qwen 3.5": ("Qwen3_5Text", DELTA | {"layer_types": ["linear_attention", "full_attention"]}),
    "LFM2": ("Lfm2", {"layer_types": ["conv", "full_attention"]}),
}


def load(family, folder):
    architecture, settings = (ON_THE_TREE | RECURRENT)[family]
    write_tiny_model(folder, architecture, **settings)
    if family == "Gemma 3 4B":  # Its config holds one for text and one for images.
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Gemma3Config(
            text_config=transformers.AutoConfig.from_pretrained(folder).to_dict(),
            vision_config=vision | {"image_size": 28, "patch_size": 14},
            mm_tokens_per_image=4,
        )
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return load_tiny(str(folder), ["planner"], flex_attention=False)  # Its kernel needs wider heads.


def tokens(count, seed):
    return random.Random(seed).choices(range(2, 300), k=count)


def plain(model, text, start):
    logits = model.peft(input_ids=torch.tensor([text], device=DEVICE)).logits[0, start - 1 : -1]
    return logits.log_softmax(-1)[range(len(logits)), text[start:]]


@pytest.mark.parametrize("shared", [60, pytest.param(530, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ON_THE_TREE | RECURRENT)
def test_two_turns_are_sampled_as_transformers_would_with_what_they_share_read_once(
    tmp_path, caplog, monkeypatch, family, shared
):
    monkeypatch.setattr(ngram_speculation, "MAX_GUESSES", 0)
    model = load(family, tmp_path)
    assert (model.uses_tree, model.uses_prefix_cache) == (family in ON_THE_TREE, family in RECURRENT)
    assert "slower" not in caplog.text
    sampler, prompts = Sampler(model), [tokens(shared, 0) + tokens(5 + n, n + 1) for n in range(3)]
    for turn in range(2):
        completions = [Completion(prompt, 6, 1.0, f"{turn} {n}") for n, prompt in enumerate(prompts)]
        sampler.sample("planner", completions)
        for each in completions:
            expected = plain(model, each.prompt + each.ids, len(each.prompt))
            assert each.logprobs == pytest.approx(expected.tolist(), abs=2e-4)
        prompts = [each.prompt + each.ids + tokens(4, 9) for each in completions]
    assert sampler.computed_tokens < shared + 100


@pytest.mark.parametrize("shared", [60, pytest.param(530, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ON_THE_TREE | RECURRENT)
def test_gradients_match_transformers(tmp_path, family, shared):
    model = load(family, tmp_path)
    parameters = [parameter.requires_grad_() for parameter in model.parameters("planner")]
    texts = [tokens(shared, 0) + tokens(30 + n, n + 1) for n in range(3)]
    texts.append(texts[0][:-7])
    expected = torch.cat([plain(model, text, shared + 3) for text in texts])
    slopes = torch.autograd.grad(expected.sum(), parameters)
    with model.using("planner"), model.holding(texts[0][:shared] * model.is_long(shared)):
        found = token_logprobs(model, texts, [range(shared + 3, len(text)) for text in texts])
        found.sum().backward()
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    for parameter, slope in zip(parameters, slopes, strict=True):
        assert (parameter.grad - slope).norm() <= 1e-3 * slope.norm()
    assert len(whiteners(model, "planner", texts)) == len(model.layers("planner"))


@cpu_only
@pytest.mark.parametrize("family", ["Llama 3", "Gemma 3 1B", "LFM2"])
def test_a_pass_over_many_tokens_keeps_less_and_gives_the_same_gradient(tmp_path, monkeypatch, family):
    model, text = load(family, tmp_path), tokens(200, 0)
    parameters = [parameter.requires_grad_() for parameter in model.parameters("planner")]

    def through(kept_tokens):
        monkeypatch.setattr(stand_ins, "CPU_KEPT_TOKENS", kept_tokens)
        sizes = []

        def pack(tensor):
            sizes.append(tensor.numel())
            return tensor

        with model.using("planner"):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                total = token_logprobs(model, [text], [range(195, 200)]).sum()
            return torch.autograd.grad(total, parameters), sum(sizes)

    (expected, whole), (found, kept) = through(200), through(50)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert kept < whole / 3
