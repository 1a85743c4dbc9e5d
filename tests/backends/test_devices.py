"""What differs on a GPU. It runs on the CPU too, and `make gpu-check` runs it on a card."""

import random
from types import SimpleNamespace

import pytest
import torch

from misstep.backends import flex
from misstep.backends.attention import Layout, tree_attention
from misstep.backends.blocks import Blocks
from misstep.backends.completions import Completion
from misstep.backends.logprobs import token_logprobs
from misstep.backends.sampler import Sampler
from misstep.backends.tree import Tree
from misstep.backends.trials import try_flex
from scenes import load_tiny, write_tiny_model

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])


def sequences(count=6):
    """A shared start, groups below it, and a stranger."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(2, 300) for _ in range(count)]

    tools = tokens(70)
    prompts = [tools + tokens(rng.randrange(10, 90)) for _ in range(count)]
    return [*(prompt + tokens(20) for prompt in prompts for _ in range(2)), [400, *tokens(30)]]


def tree_of(texts):
    tree = Tree()
    for text in sorted(texts):
        tree.add(text)
    return tree


def plain(model, text, start):
    model.peft.set_adapter("planner")
    ids = torch.tensor([text], device=model.hardware.device)
    logprobs = model.peft(input_ids=ids).logits[0, start - 1 : -1].float().log_softmax(-1)
    return logprobs.gather(1, ids[0, start:, None])[:, 0]


@on_each_device
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize("architecture", ["Llama", "Qwen2", "Qwen3"])
def test_training_and_sampling_match_transformers(tmp_path, device, dtype, tolerance, architecture):
    name = write_tiny_model(tmp_path, architecture, head_dim=32, initializer_range=0.1)
    model, texts = load_tiny(name, device=device, dtype=dtype, activation_checkpointing=True), sequences(3)
    assert (model.uses_tree, model.uses_flex) == (True, device == "cuda")
    Sampler(model).sample(
        "planner", completions := [Completion(text, 6, 1.0, str(n)) for n, text in enumerate(texts)]
    )
    parameters = model.parameters("planner")

    def flat_gradient(logprobs):
        return torch.cat([part.flatten() for part in torch.autograd.grad(logprobs.sum(), parameters)])

    expected = torch.cat([plain(model, text, 20) for text in texts])
    reference = flat_gradient(expected)
    with model.using("planner"):
        found = token_logprobs(model, texts, [range(20, len(text)) for text in texts])
        gradient = flat_gradient(found)
    assert (found - expected).abs().max() < tolerance
    assert (gradient - reference).norm() < tolerance * reference.norm()

    for completion in completions:
        own = plain(model, completion.prompt + completion.ids, len(completion.prompt))
        assert completion.logprobs == pytest.approx(own.tolist(), abs=tolerance)


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_checkpointing_keeps_fewer_activations_and_gives_the_same_gradient(tiny, prefix_tree):
    def run(checkpointing):
        model, kept = load_tiny(tiny, prefix_tree=prefix_tree, activation_checkpointing=checkpointing), []
        parameters = [parameter.requires_grad_() for parameter in model.parameters("planner")]
        with model.using("planner"):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
                found = token_logprobs(model, sequences(), [[30]] * 12 + [[25]])
            return sum(kept), torch.autograd.grad(found.sum(), parameters)

    (whole, expected), (few, found) = run(False), run(True)
    assert few < whole / 2
    torch.testing.assert_close(found, expected)


def test_the_sparse_mask_lists_just_the_blocks_in_which_a_node_has_an_ancestor():
    tree = tree_of(sequences(20))
    mask = flex.TreeMask.of(tree, torch.device("cpu")).blocks
    paths, blocks = tree.paths(range(len(tree))), mask.to_dense()[0, 0]
    needed = {
        (node // flex.BLOCK, int(key))
        for node, path in enumerate(paths)
        for key in path[path >= 0] // flex.BLOCK
    }
    assert {tuple(pair) for pair in blocks.nonzero().tolist()} == needed
    assert len(needed) < blocks.numel() / 4


@on_each_device
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_gives_what_the_bands_do(device, monkeypatch):
    if device == "cpu":  # Compiling for a CPU takes minutes.
        monkeypatch.setattr(flex, "_kernel", lambda: flex.flex_attention)
    tree, device = tree_of(sequences()), torch.device(device)
    states = [torch.randn(1, heads, len(tree), 32, device=device) for heads in (4, 2, 2)]
    layouts = (
        flex.TreeMask.of(tree, device),
        Layout(torch.arange(len(tree)), Blocks.of(tree.paths(range(len(tree))), device)),
    )
    found, expected = (
        tree_attention(SimpleNamespace(layer_idx=0), *states, None, tree_layout=own, scaling=0.2)[0]
        for own in layouts
    )
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def test_a_flex_kernel_that_fails_or_is_wrong_fails_its_trial(tiny, monkeypatch):
    def masked(query, key, value, block_mask, **settings):
        nodes = torch.arange(query.shape[2])
        mask = block_mask.mask_mod(0, 0, nodes[:, None], nodes)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **settings)

    def causal(*states, block_mask, **settings):
        return torch.nn.functional.scaled_dot_product_attention(*states, is_causal=True, **settings)

    base = load_tiny(tiny, device="cpu").base
    for kernel, problem in [(masked, ""), (causal, "its output differs"), (None, "TypeError")]:
        monkeypatch.setattr(flex, "_kernel", lambda kernel=kernel: kernel)
        assert try_flex(base) == problem
