"""Trying each fast path on a small input before it is trusted. A trial returns what went wrong, if any."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from misstep.backends import attention
from misstep.backends.architecture import head_shape
from misstep.backends.attention import Layout
from misstep.backends.blocks import Blocks
from misstep.backends.flex import BLOCK, TreeMask
from misstep.backends.fused import FusedLayer, fusable
from misstep.backends.packed import UnpackedLinear, frozen_as, standing_in
from misstep.backends.prefix_cache import Batch, State
from misstep.backends.projection import Projection
from misstep.backends.tree import Tree
from misstep.core.errors import is_out_of_memory


@torch.no_grad()
def try_tree(base: Any) -> str:
    """Try the prefix tree. A model may change its logits, carry state or ignore custom attention."""
    if getattr(base.config.get_text_config(), "attn_logit_softcapping", None):  # A short text would pass.
        return "it caps its attention scores"
    if not any(type(module) is nn.Linear for module in base.get_decoder().modules()):
        return "it has no linear layers"
    return _try_with(base, dict)


@torch.inference_mode()
def try_prefix_cache(base: Any) -> str:
    """Try going on from a saved state by several tokens, and then in one batch with a longer text."""

    def problem() -> str:
        texts = [5, 6, 7, 8, 9, 10], [5, 6, 11, 12]
        start = State.after(base, [5, 6])
        batch = Batch(base, [State.after(base, text[2:], start) for text in texts])
        batch.advance([0, 1], [13, 13])
        plain = [base(torch.tensor([[*text, 13]], device=base.device)).logits[0, -1] for text in texts]
        return _compare(batch.logits, torch.stack(plain))

    return _caught(problem)


@torch.no_grad()
def try_fused(base: Any) -> str:
    """Try the fused layer, which relies on how transformers calls a layer and on what it computes."""
    frozen = frozen_as(UnpackedLinear, base)

    def projection(layer: nn.Module) -> Projection:
        return Projection(frozen[layer])

    return _try_with(base, lambda: {layer: FusedLayer(layer, projection) for layer in fusable(base)})


def _try_with(base: Any, forwards: Callable[[], Mapping[nn.Module, Any]]) -> str:
    tree = Tree()
    tree.add([5, 6, 7, 8])
    nodes = tree.add([5, 9, 10])

    def problem() -> str:
        with standing_in(forwards()):
            hidden = attention.decode(base, tree.tokens, tree.depths, Layout.of(base, tree, range(len(tree))))
        ours = attention.logits(base, hidden[nodes])
        return _compare(ours, base(torch.tensor([[5, 9, 10]], device=base.device)).logits[0])

    return _caught(problem)


def _caught(problem: Callable[[], str]) -> str:
    try:
        return problem()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return type(error).__name__


@torch.enable_grad()
def try_flex(base: Any) -> str:
    """Try FlexAttention, whose kernel may fail to compile for this card and head shape."""
    tree, (key_heads, width) = Tree(), head_shape(base)
    for branch in range(3):
        tree.add([0] * 20 + [branch] * BLOCK)
    draws = torch.Generator().manual_seed(0)
    states = [
        torch.randn(1, heads, len(tree), width, generator=draws).to(base.device, base.dtype).requires_grad_()
        for heads in (base.config.get_text_config().num_attention_heads, key_heads, key_heads)
    ]

    def through(attend: Callable[..., Tensor]) -> Tensor:
        output = attend(*states, None)
        slopes = torch.autograd.grad(output.float().square().sum(), states)
        return torch.cat([part.flatten() for part in (output.detach(), *slopes)])

    def in_blocks(query: Tensor, key: Tensor, value: Tensor, scale: None) -> Tensor:
        blocks = Blocks.of(tree.paths(range(len(tree))), base.device)
        return blocks.attend(
            query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), scale
        )

    return _caught(lambda: _compare(through(TreeMask.of(tree, base.device).attend), through(in_blocks)))


def _compare(actual: Tensor, expected: Tensor) -> str:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 5e-2
    close = (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm()
    return "" if close else "its output differs"
