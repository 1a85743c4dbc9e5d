import random

import pytest
import torch

from misstep.backends import sampler as sampling
from misstep.backends.completions import Completion
from misstep.backends.sampler import Sampler
from misstep.backends.spans import Spans
from misstep.backends.tree import Tree
from scenes import load_tiny


def tokens(rng, count):
    return [rng.randrange(2, 300) for _ in range(count)]


def converse(sampler, pauses=bool, turns=3):
    """Six episodes under two long tool lists. Each turn's prompt extends the last turn's reply."""
    rng, written = random.Random(0), []
    prompts = [tools + tokens(rng, 30) for tools in (tokens(rng, 520), tokens(rng, 560)) for _ in range(3)]
    for turn in range(turns):
        completions = [Completion(prompt, 20, 1.0, f"{turn} {n}") for n, prompt in enumerate(prompts)]
        while not all(completion.done for completion in completions):
            sampler.sample("planner", completions, pauses)
        written += completions
        prompts = [c.prompt + c.ids + tokens(rng, rng.randrange(1, 60)) for c in completions]
    return written


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_spans_give_what_a_dense_mask_does_however_the_nodes_are_numbered(seed, gathers):
    rng, tree = random.Random(seed), Tree()
    for _ in range(30):
        tree.add(tokens(rng, rng.choice([1, 1, 3, 20, 50])), rng.randrange(-1, len(tree)))
    nodes = [node for node in range(len(tree)) if rng.random() < 0.95]
    visible = torch.zeros(len(nodes), len(tree), dtype=torch.bool)
    for row, path in zip(visible, tree.paths(nodes), strict=True):
        row[path[path >= 0]] = True
    shapes = (len(nodes), 4, 8), (len(tree), 2, 8), (len(tree), 2, 8)
    query, *sources = states = [torch.randn(shape, requires_grad=not gathers) for shape in shapes]
    output = Spans.of(tree, nodes, gathers=gathers).attend(query, sources, 0.7)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(part.transpose(0, 1) for part in states), visible, scale=0.7, enable_gqa=True
    ).transpose(0, 1)
    torch.testing.assert_close(output, expected, atol=1e-5, rtol=0)
    if not gathers:
        gradients = (torch.autograd.grad(result.square().sum(), states) for result in (output, expected))
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pauses", [bool, lambda: True])
@pytest.mark.parametrize("capacity", [100, 800, 1700, 10_000])
def test_long_episodes_sample_as_transformers_does_however_full_the_store_is(tiny, capacity, pauses):
    sampler = Sampler(load_tiny(tiny))
    sampler._capacity = sampler._long_capacity = capacity
    sampler.reset()
    plain = converse(Sampler(load_tiny(tiny, prefix_tree=False)))
    for completion, expected in zip(converse(sampler, pauses), plain, strict=True):
        assert completion.ids == expected.ids
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.3)])
def test_replies_that_outgrow_their_room_in_the_store_go_on(tiny, dtype, tolerance):
    sampler, plain = Sampler(load_tiny(tiny, dtype=dtype)), load_tiny(tiny)
    sampler._long_capacity = 750
    completions = [Completion(tokens(random.Random(0), 520), 150, 1.0, str(n)) for n in range(3)]
    sampler.sample("planner", completions)
    for completion in completions:
        logits = plain.peft(input_ids=torch.tensor([completion.prompt + completion.ids])).logits[0, 519:-1]
        expected = logits.log_softmax(-1)[range(len(logits)), completion.ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def test_the_default_store_grows_so_that_earlier_turns_are_read_once(tiny, monkeypatch):
    monkeypatch.setattr(sampling.NgramSpeculator, "guess", lambda *_: [])
    sampler, distinct = Sampler(load_tiny(tiny)), Tree()
    sampler._capacity = 100
    sampler.reset()
    for completion in converse(sampler):
        distinct.add(completion.prompt + completion.ids[:-1])
    assert sampler.computed_tokens == len(distinct)


def test_a_full_store_drops_the_keys_that_were_used_longest_ago(tiny, monkeypatch):
    monkeypatch.setattr(sampling.NgramSpeculator, "guess", lambda *_: [])
    sampler, rng = Sampler(load_tiny(tiny)), random.Random(0)
    sampler._long_capacity = 1300
    first, second, third = (tokens(rng, 600) for _ in range(3))

    def cost(prompt):
        before = sampler.computed_tokens
        sampler.sample("planner", [Completion(prompt, 1)])
        return sampler.computed_tokens - before

    assert [cost(first), cost(second), cost(first + tokens(rng, 20)), cost(third)] == [600, 600, 20, 600]
    assert cost(first) < 20
    assert cost(second) > 500
