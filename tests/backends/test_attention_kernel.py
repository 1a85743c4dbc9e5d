import pytest
import torch

from misstep.backends import attention_kernel, packed

SCALE = 0.3


@pytest.fixture(autouse=True)
def through_onednn(monkeypatch):
    monkeypatch.setattr(packed, "prefers_mkl", lambda: False)
    monkeypatch.setattr(attention_kernel, "LEAST_SCORES", 0)
    monkeypatch.setattr(attention_kernel, "BLOCK_ROWS", (16, 16))


def states(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 21, 3, 8), (2, 21, 8), (2, 21, 8), (2, 21, 3, 8)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def plain(query, key, value, gradient, causal):
    inputs = [part.double().requires_grad_() for part in (query, key, value)]
    scores = torch.einsum("hqrw,hkw->hrqk", *inputs[:2]) * SCALE
    if causal:
        scores = scores.masked_fill(torch.ones(21, 21).triu(1).bool(), -torch.inf)
    output = torch.einsum("hrqk,hkw->hqrw", scores.softmax(-1), inputs[2])
    return [output, scores.logsumexp(-1).mT, *torch.autograd.grad(output, inputs, gradient.double())]


def worst_error(query, key, value, gradient, causal):
    merged = attention_kernel.forward(query, key, value, causal, SCALE)
    found = [*merged, *attention_kernel.backward(gradient, query, key, value, *merged, causal, SCALE)]
    pairs = zip(found, plain(query, key, value, gradient, causal), strict=True)
    return torch.stack([(ours - true).norm() / true.norm() for ours, true in pairs]).max()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.015)])
def test_a_shifted_sigmoid_gives_what_softmax_does(monkeypatch, causal, dtype, tolerance):
    if not packed.can_pack(torch.empty(0, dtype=dtype)):
        pytest.skip("oneDNN lacks this dtype here")
    monkeypatch.setattr(attention_kernel, "flash", None)
    monkeypatch.setattr(attention_kernel, "_flash_backward", None)
    assert worst_error(*states(dtype), causal) < tolerance


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("keys", "offset"), [(slice(1), -200), (slice(1), -45), (slice(1), 12), (slice(21), 300)]
)
def test_scores_far_from_zero_or_from_the_first_keys_are_still_right(causal, keys, offset):
    query, key, value, gradient = states()
    query[..., 0] = 1 / SCALE
    key[:, keys, 0] += offset
    assert worst_error(query, key, value, gradient, causal) < (0.02 if offset == 12 else 1e-3)
