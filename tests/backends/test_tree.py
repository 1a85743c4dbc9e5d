import random

import pytest
import torch

from misstep.backends import blocks, packed
from misstep.backends.completions import Completion
from misstep.backends.logprobs import token_logprobs
from misstep.backends.pieces import split_by_size
from misstep.backends.sampler import Sampler
from misstep.backends.tree import Tree
from misstep.config.schema import Lora
from misstep.core.errors import UserError
from misstep.types.reflection import parse_reflection, reflection_pattern
from scenes import DEVICE, load_tiny, write_tiny_model


def branching(count=12, seed=0):
    """Sequences that share prefixes of many lengths, with a copy, a prefix of another, and a stranger."""
    rng = random.Random(seed)
    sequences = [[rng.randrange(2, 300) for _ in range(90)]]
    while len(sequences) < count:
        stem = rng.choice(sequences)
        sequences.append(stem[: rng.randrange(20, len(stem))] + [rng.randrange(2, 300) for _ in range(25)])
    return [*sequences, sequences[0], sequences[1][:30], list(range(400, 425))]


def plain_logprobs(model, adapter, sequence, start, temperature=1.0):
    """Straight from PEFT and transformers."""
    model.peft.set_adapter(adapter)
    ids = torch.tensor([sequence], device=DEVICE)
    logits = model.peft(input_ids=ids).logits[0, start - 1 : -1].float()
    return (logits / temperature).log_softmax(-1).gather(1, ids[0, start:, None])[:, 0]


@pytest.mark.parametrize("architecture", ["Llama", "Qwen2", "Qwen3"])
def test_tree_logprobs_and_gradients_match_transformers(tmp_path, architecture, monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BAND_KEYS", 300)
    model = load_tiny(write_tiny_model(tmp_path, architecture))
    assert model.uses_tree
    sequences, parameters = branching(), model.parameters("planner")
    expected = torch.cat([plain_logprobs(model, "planner", sequence, 15, 0.7) for sequence in sequences])
    weights = torch.randn_like(expected)
    expected_gradients = torch.autograd.grad((weights * expected).sum(), parameters)
    with model.using("planner"):
        found = token_logprobs(model, sequences, [range(15, len(s)) for s in sequences], 0.7)
        gradients = torch.autograd.grad((weights * found).sum(), parameters)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    for gradient, reference in zip(gradients, expected_gradients, strict=True):
        assert (gradient - reference).norm() < 1e-4 * reference.norm()


def test_a_model_that_cannot_take_the_tree_falls_back_and_says_so(tmp_path, caplog):
    model = load_tiny(write_tiny_model(tmp_path, "Cohere", logit_scale=0.25))
    assert "a slower path is used" in caplog.text
    [completion] = sample(model, [branching()[0]], temperature=1.0)
    sequence = completion.prompt + completion.ids
    expected = plain_logprobs(model, "planner", sequence, len(completion.prompt))
    with model.using("planner"):
        found = token_logprobs(model, [sequence], [range(len(completion.prompt), len(sequence))])
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    torch.testing.assert_close(found, expected)


def test_intels_and_other_cpus_multiplications_give_one_gradient(tmp_path, monkeypatch):
    model, [sequence, *_] = load_tiny(write_tiny_model(tmp_path, "Qwen2")), branching()
    parameters, found = [parameter.requires_grad_() for parameter in model.parameters("planner")], []
    for is_intel in (True, False):
        monkeypatch.setattr(packed, "prefers_mkl", lambda is_intel=is_intel: is_intel)
        with model.using("planner"):
            logprobs = token_logprobs(model, [sequence], [range(15, len(sequence))])
            found.append(torch.autograd.grad(logprobs.sum(), parameters))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_an_adapter_on_the_output_head_is_used_and_trained(tiny):
    model, [sequence, *_] = load_tiny(tiny, ()), branching()
    model.add_adapter("planner", Lora(r=4, target_modules=["q_proj", "lm_head"]), seed=0)
    parameters = [torch.nn.init.normal_(p, std=0.1).requires_grad_() for p in model.parameters("planner")]
    expected = torch.autograd.grad(plain_logprobs(model, "planner", sequence, 15).sum(), parameters)
    with model.using("planner"):
        found = token_logprobs(model, [sequence], [range(15, len(sequence))])
        torch.testing.assert_close(torch.autograd.grad(found.sum(), parameters), expected, atol=1e-3, rtol=0)


def test_attention_grows_with_the_batch_and_not_with_its_square():
    def scores(count):
        tree, rng = Tree(), random.Random(0)
        for _ in range(count):
            tree.add([*range(100), *(rng.randrange(10**6) for _ in range(rng.randrange(20, 200)))])
        layout = blocks.Blocks.of(tree.paths(range(len(tree))), torch.device("cpu"))
        return sum(band.visible.numel() for band in layout.bands) / len(tree)

    assert scores(200) < 1.2 * scores(20)


def test_pieces_keep_to_the_budget_and_hold_every_sequence_once():
    sequences = branching(40)
    pieces = split_by_size(sequences, 200)
    assert sorted(index for piece in pieces for index in piece) == list(range(len(sequences)))
    for piece in pieces:
        tree = Tree()
        for index in piece:
            tree.add(sequences[index])
        assert len(tree) <= 200 or len(piece) == 1


def sample(model, prompts, temperature=0.0, adapter="planner", sampler=None, tokens=12):
    completions = [
        Completion(prompt, tokens, temperature, key=str(index)) for index, prompt in enumerate(prompts)
    ]
    (sampler or Sampler(model)).sample(adapter, completions)
    return completions


def test_greedy_sampling_matches_generate(tiny):
    model = load_tiny(tiny)
    for completion in sample(model, branching(4)):
        model.peft.set_adapter("planner")
        expected = model.peft.generate(
            input_ids=torch.tensor([completion.prompt], device=DEVICE), max_new_tokens=12, do_sample=False
        )
        assert completion.prompt + completion.ids == expected[0].tolist()
        assert completion.cut != completion.ended


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.3)])
def test_sampled_logprobs_match_transformers_at_the_temperature(tiny, dtype, tolerance):
    model = load_tiny(tiny, dtype=dtype)
    assert model.uses_tree
    for completion in sample(model, branching(4) * 2, temperature=0.7):
        expected = plain_logprobs(
            model, "planner", completion.prompt + completion.ids, len(completion.prompt), 0.7
        )
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def test_samples_follow_the_models_distribution(tiny):
    model, prompt = load_tiny(tiny), branching()[0]
    firsts = torch.tensor([d.ids[0] for d in sample(model, [prompt] * 4000, temperature=0.4, tokens=1)])
    model.peft.set_adapter("planner")
    logits = model.peft(input_ids=torch.tensor([prompt], device=DEVICE)).logits[0, -1]
    expected = (logits / 0.4).softmax(-1).cpu()
    assert expected.max() > 0.05
    assert (torch.bincount(firsts, minlength=len(expected)) / 4000 - expected).abs().max() < 0.025


@pytest.mark.parametrize("capacity", [50, 160, 400])
def test_samples_do_not_depend_on_the_path_or_on_how_full_the_store_is(tiny, capacity):
    prompts, model = branching(6) * 2, load_tiny(tiny)
    expected = [
        completion.ids for completion in sample(load_tiny(tiny, prefix_tree=False), prompts, 1.0, tokens=30)
    ]
    cramped = Sampler(model)
    cramped._store.capacity = capacity
    assert [
        completion.ids for completion in sample(model, prompts, 1.0, sampler=cramped, tokens=30)
    ] == expected


@pytest.mark.parametrize("prefix_tree", [True, False])
@pytest.mark.slow
def test_sampling_that_runs_out_of_memory_goes_on_in_smaller_batches(tiny, prefix_tree):
    prompts, model = branching(6) * 2, load_tiny(tiny, prefix_tree=prefix_tree)
    expected = [completion.ids for completion in sample(model, prompts, 1.0)]
    passes, room = [], 14

    def check(_, inputs):
        passes.append(rows := inputs[0].shape[:-1].numel())
        if len(passes) > 3 and rows > room:
            torch.empty(2**60, dtype=torch.uint8)

    model.head.register_forward_pre_hook(check)
    assert [completion.ids for completion in sample(model, prompts, 1.0)] == expected
    assert max(passes[3:]) > room
    room = 0
    with pytest.raises(UserError, match=r"sampling one reply.*runtime\.max_context"):
        sample(model, prompts, 1.0)


def test_typical_replies_save_passes_and_change_no_sample(tiny):
    def run(typical):
        model, passes = load_tiny(tiny), []
        model.head.register_forward_hook(lambda *_: passes.append(1))
        sampler = Sampler(model)
        sampler.typical["planner"] = typical
        return [(d.prompt, d.ids) for d in sample(model, branching(4), 1.0, sampler=sampler)], len(passes)

    expected, unaided = run([])
    found, aided = run(expected * 8)
    assert found == expected
    assert aided < unaided / 2


def test_each_distinct_token_is_computed_once_and_adapters_never_share_keys(tiny):
    model, prompt = load_tiny(tiny), branching()[0]
    sampler = Sampler(model)
    completions = sample(model, [prompt] * 8, sampler=sampler)
    alone = Sampler(model)
    sample(model, [prompt], sampler=alone)
    assert sampler.computed_tokens == alone.computed_tokens < 2 * len(prompt)
    texts = {tuple(completions[0].ids)}
    for adapter in ("critic", None):
        [after_planner] = sample(model, [prompt], adapter=adapter, sampler=sampler)
        assert after_planner.ids == sample(model, [prompt], adapter=adapter)[0].ids
        texts.add(tuple(after_planner.ids))
    assert len(texts) == 3


def test_an_adapter_samples_alike_beside_one_that_is_on_other_layers(tiny):
    def sampled(model):
        Sampler(model).sample("planner", [completion := Completion([5, 6, 7], 6)])
        return completion.logprobs

    model = load_tiny(tiny, ())
    model.add_adapter("planner", Lora(r=4, target_modules=["q_proj"]), seed=0)
    alone = sampled(model)
    model.add_adapter("critic", Lora(r=4, target_modules=["v_proj"]), seed=0)
    model.drop_merged()
    assert sampled(model) == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_a_random_model_can_be_held_to_the_reflection_format(tiny, prefix_tree):
    sampler = Sampler(load_tiny(tiny, prefix_tree=prefix_tree))
    completions = [
        Completion([5, 6, 7], 1000, 1.0, str(key), pattern=reflection_pattern(4)) for key in range(6)
    ]
    sampler.sample(None, completions)
    texts = {sampler.model.chat.decode(completion.ids) for completion in completions}
    assert [parse_reflection(text).problem for text in texts] == [""] * 6


def test_drafts_that_are_paused_and_given_again_in_any_company_write_the_same(tiny):
    sampler, prompt = Sampler(load_tiny(tiny)), list(range(5, 25))
    sampler.sample("planner", [whole := Completion(prompt, 12)])
    ahead, behind = Completion(prompt, 12), Completion(prompt, 12)
    sampler.reset()
    for _ in range(5):
        sampler.sample("planner", [ahead], lambda: True)
    assert 0 < len(ahead.ids) < 12
    sampler.reset()
    sampler.sample("planner", [behind], lambda: True)  # It leaves a node with no keys on the other's path.
    sampler.sample("planner", [ahead])
    sampler.sample("planner", [behind])
    assert ahead.ids == behind.ids == whole.ids
    assert ahead.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


@pytest.mark.parametrize("count", [4, 12])
def test_drafts_that_overfill_the_store_are_not_read_again_at_every_pause(tiny, count):
    def written(pauses):
        sampler = Sampler(load_tiny(tiny))
        sampler._capacity = 500
        sampler.reset()
        completions = {
            role: [Completion([5 + n] * 80, 12) for n in range(count)] for role in ("planner", "critic")
        }
        while not all(completion.done for own in completions.values() for completion in own):
            for role, own in completions.items():
                sampler.sample(role, own, pauses)
        return [completion.ids for own in completions.values() for completion in own], sampler.computed_tokens

    (whole, least), (paused, spent) = written(bool), written(lambda: True)
    assert paused == whole
    assert spent <= 2 * least
