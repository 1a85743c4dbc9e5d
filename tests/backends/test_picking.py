import pytest
import torch

from misstep.backends.picking import pick


@pytest.fixture
def logits():
    """Wider than a shelf and no multiple of one, with whole shelves and both ends ruled out."""
    logits = torch.randn(3, 700, generator=torch.Generator().manual_seed(0)) * 3
    logits[:, :5] = logits[:, 120:400] = logits[:, -5:] = float("-inf")
    return logits


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_a_draw_picks_the_token_that_it_falls_on_in_the_cumulative_distribution(logits, temperature):
    draws = [(index + 0.5) / 500 for index in range(500)]
    rows = [2 * (index % 2) for index in range(500)]
    chances = (logits.double() / temperature).softmax(-1)
    for row, draw, (token, logprob) in zip(rows, draws, pick(logits, rows, temperature, draws), strict=True):
        assert token == (chances[row].cumsum(0) <= draw).sum()
        assert logprob == pytest.approx(chances[row, token].log().item(), abs=1e-5)


def test_the_least_and_greatest_draws_pick_tokens_that_are_allowed(logits):
    assert [token for token, _ in pick(logits.clamp(max=0), [0, 0], 1.0, [0.0, 1 - 2**-53])] == [5, 694]


def test_temperature_zero_picks_the_likeliest(logits):
    assert [token for token, _ in pick(logits, [2, 0, 1], 0.0, [])] == logits.argmax(-1)[[2, 0, 1]].tolist()
