"""Trying each fast path on a small input before it is trusted. A trial returns what went wrong, if any."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from misstep.backends import attention
from misstep.backends.attention import Layout, tree_attention
from misstep.backends.flex import BLOCK, TreeMask
from misstep.backends.fused import FusedLayer, fusable
from misstep.backends.packed import UnpackedLinear, frozen_as, standing_in
from misstep.backends.projection import Projection
from misstep.backends.tree import Tree
from misstep.core.errors import is_out_of_memory


def head_shape(config: Any) -> tuple[int, int]:
    """Return the number of key heads, and each one's width."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return heads, getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@torch.no_grad()
def try_tree(base: Any, context: int) -> str:
    """Try the prefix tree. A model may change its logits, carry state or ignore custom attention."""
    config, decoder = base.config, base.get_decoder()
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    if window and window < context:
        return "it limits attention to a window"
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        return "it has recurrent layers"
    if not any(type(module) is nn.Linear for module in decoder.modules()):
        return "it has no linear layers"
    return _try_with(base, dict)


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
    try:
        layout = Layout.of(tree.paths(range(len(tree))), base.device)
        with standing_in(forwards()):
            hidden = attention.decode(base, tree.tokens, tree.depths, layout)
        ours = attention.logits(base, hidden[nodes])
        return _compare(ours, base(torch.tensor([[5, 9, 10]], device=base.device)).logits[0])
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return type(error).__name__


@torch.enable_grad()
def try_flex(base: Any) -> str:
    """Try FlexAttention, whose kernel may fail to compile for this card and head shape."""
    tree, (key_heads, width) = Tree(), head_shape(base.config)
    for branch in range(3):
        tree.add([0] * 20 + [branch] * BLOCK)
    draws = torch.Generator().manual_seed(0)
    states = [
        torch.randn(1, heads, len(tree), width, generator=draws).to(base.device, base.dtype).requires_grad_()
        for heads in (base.config.num_attention_heads, key_heads, key_heads)
    ]

    def through(layout: Layout | TreeMask) -> Tensor:
        query, key, value = states
        output, _ = tree_attention(None, query, key, value, None, tree_layout=layout)
        slopes = torch.autograd.grad(output.float().square().sum(), states)
        return torch.cat([part.flatten() for part in (output.detach(), *slopes)])

    expected = through(Layout.of(tree.paths(range(len(tree))), base.device))
    try:
        return _compare(through(TreeMask.of(tree, base.device)), expected)
    except Exception as error:
        return type(error).__name__


def _compare(actual: Tensor, expected: Tensor) -> str:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 5e-2
    close = (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm()
    return "" if close else "its output differs"
