"""Attention with its log-sum-exp on a CPU, forward and back.

torch's flash kernel multiplies with MKL, which on AMD's CPUs reaches a fifth of oneDNN's speed. There, a
large span goes through oneDNN's multiplications. Those cannot end in an exponential, but they can end in a
sigmoid, which is the same to the last bit of an fp32 for scores below -17. So each query's scores are first
shifted down, by two more columns of the multiplication.

Queries are [key heads, rows, heads for each, width]. Keys and values are [key heads, keys, width].
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from misstep.backends import packed

LEAST_SCORES = 2**17
"""With fewer scores than this for a key head, the flash kernel's single call is faster."""
BLOCK_SCORES, BLOCK_ROWS = 10**6, (128, 512)
"""A block is to stay in the cache, and still have enough rows to pay for packing its keys."""
CEILING = 2.0**-24
"""Up to this result, a sigmoid is an exponential."""
HEADROOM = 64.0
"""The first key's score is shifted to minus this. Others may be 47 higher, and underflow from 23 lower."""

# The public `scaled_dot_product_attention` runs these kernels, but does not return the log-sum-exp.
flash = torch._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def forward(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> list[Tensor]:
    """Return the output and the log-sum-exp. If `causal`, the keys are the rows' own."""
    if _suits_onednn(query, key, causal) and (results := _shifted_forward(query, key, value, causal, scale)):
        return results
    inputs = _for_flash(query, causal), key.unsqueeze(1), value.unsqueeze(1)
    return [_from_flash(result, query, causal) for result in flash(*inputs, is_causal=causal, scale=scale)]


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    sums: Tensor,
    causal: bool,
    scale: float,
) -> list[Tensor]:
    """Return the gradients of the query, key and value. `output` and `sums` may cover further keys."""
    if _suits_onednn(query, key, causal):
        return _shifted_backward(gradient, query, key, value, output, sums, causal, scale)
    gradient, rows, output, sums = (_for_flash(part, causal) for part in (gradient, query, output, sums))
    at_rows, at_key, at_value = _flash_backward(
        gradient, rows, key.unsqueeze(1), value.unsqueeze(1), output, sums, 0.0, causal, scale=scale
    )
    return [_from_flash(at_rows, query, causal), at_key[:, 0], at_value[:, 0]]


def _for_flash(rows: Tensor, causal: bool) -> Tensor:
    return rows.transpose(1, 2) if causal else rows.flatten(1, 2).unsqueeze(1)


def _from_flash(result: Tensor, query: Tensor, causal: bool) -> Tensor:
    return result.transpose(1, 2) if causal else result[:, 0].unflatten(1, query.shape[1:3])


def _suits_onednn(query: Tensor, key: Tensor, causal: bool) -> bool:
    scores = query.shape[1:3].numel() * key.shape[1] // (4 if causal else 1)
    return scores >= LEAST_SCORES and not packed.prefers_mkl() and packed.can_pack(query)


def _shifted_forward(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> list[Tensor]:
    """Return nothing if a score was too far above the first key's."""
    scaled = query.flatten(1, 2) * scale
    shift = (scaled * key[:, :1]).sum(dim=-1, dtype=torch.float32).add_(HEADROOM).round_()
    scaled, key, value = _with_shift(scaled, shift), _with_ones(key), _dense(value)
    output, totals = value.new_empty(*shift.shape, value.shape[-1]), torch.empty_like(shift)
    for head, rows, keys, seen in _blocks(query, key, causal):
        weights = _weights(scaled[head, rows], key[head, keys], seen)
        totals[head, rows] = total = weights.sum(dim=-1)
        if total.max().item() > CEILING:
            return []
        output[head, rows] = _multiply(weights, value[head, keys].T)
    shift = -scaled[..., -2:].sum(dim=-1, dtype=torch.float32)
    results = output / totals.unsqueeze(-1), totals.log().add_(shift)
    return [result.unflatten(1, query.shape[1:3]) for result in results]


def _shifted_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    sums: Tensor,
    causal: bool,
    scale: float,
) -> list[Tensor]:
    gradient, scaled = gradient.flatten(1, 2) / CEILING, query.flatten(1, 2) * scale
    at_query, at_key, at_value = (
        torch.zeros(states.shape, dtype=torch.float32) for states in (scaled, key.mT, value.mT)
    )
    shifted = _with_shift(scaled, sums.flatten(1, 2) - math.log(CEILING))
    centred = _with_shift(gradient, (gradient.float() * output.flatten(1, 2)).sum(dim=-1))
    key, wide_key, wide_value = _dense(key), _with_ones(key), _with_ones(value)
    for head, rows, keys, seen in _blocks(query, key, causal):
        weights = _weights(shifted[head, rows], wide_key[head, keys], seen)
        at_scores = _multiply(centred[head, rows], wide_value[head, keys]).mul_(weights)
        at_query[head, rows] = _multiply(at_scores, key[head, keys].T)
        at_key[head, :, keys] += _multiply(scaled[head, rows].T, at_scores.T)
        at_value[head, :, keys] += _multiply(gradient[head, rows].T, weights.T)
    return [at_query.mul_(scale).view(query.shape), at_key.mT, at_value.mT]


def _blocks(query: Tensor, key: Tensor, causal: bool) -> Iterator[tuple[int, slice, slice, Tensor | None]]:
    """Yield a head, some of its flattened rows, their keys, and which of the last keys each row sees."""
    heads, count, repeats, _ = query.shape
    fitting = BLOCK_SCORES * (1 + causal) // key.shape[1]
    size = math.ceil(min(max(BLOCK_ROWS[0], fitting // 32 * 32), BLOCK_ROWS[1]) / repeats)
    seen = query.new_ones(size, size).tril_().repeat_interleave(repeats, dim=0) if causal else None
    for head in range(heads):
        for start in range(0, count, size):
            stop = min(start + size, count)
            rows = slice(start * repeats, stop * repeats)
            if seen is None:
                yield head, rows, slice(key.shape[1]), None
            else:
                yield head, rows, slice(stop), seen[: rows.stop - rows.start, : stop - start]


def _weights(rows: Tensor, keys: Tensor, seen: Tensor | None) -> Tensor:
    weights = _multiply(rows, keys, "sigmoid")
    if seen is not None:
        weights[:, -seen.shape[1] :].mul_(seen)
    return weights


def _with_shift(rows: Tensor, shift: Tensor) -> Tensor:
    """Append minus the shift. It takes two columns, since one bf16 is too coarse."""
    coarse = shift.to(rows.dtype)
    return torch.cat([rows, -torch.stack([coarse, (shift - coarse).to(rows.dtype)], dim=-1)], dim=-1)


def _with_ones(keys: Tensor) -> Tensor:
    return functional.pad(keys, (0, 2), value=1)


def _dense(states: Tensor) -> Tensor:
    """With gaps between its rows, a matrix would go to oneDNN's reference kernel, which is very slow."""
    return states if states[0].is_contiguous() else states.contiguous()


def _multiply(rows: Tensor, columns: Tensor, then: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, columns, None, then, [], "")
