"""The decoder layer of Llama, SmolLM, Qwen and Granite in fewer passes over memory, for CPUs.

transformers' own layer makes a new tensor at each small step, and autograd keeps most of them. This one works
in place, and its backward pass is written out, so that it keeps only what is dear to make again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from misstep.backends.attention import Layout
from misstep.backends.packed import can_pack
from misstep.backends.projection import Projection

LAYERS = (
    "LlamaDecoderLayer",
    "SmolLM3DecoderLayer",
    "Qwen2DecoderLayer",
    "Qwen3DecoderLayer",
    "GraniteDecoderLayer",
    "GraniteMoeHybridDecoderLayer",
)


def fusable(base: Any) -> list[nn.Module]:
    fits = getattr(base.config, "hidden_act", "") == "silu" and can_pack(next(base.parameters()))
    layers = [module for module in base.modules() if fits and type(module).__name__ in LAYERS]
    return [layer for layer in layers if not getattr(layer, "has_experts", False)]


class FusedLayer:
    """This stands in for a decoder layer's forward over a tree. Only LoRA weights get a gradient."""

    def __init__(self, layer: Any, projection: Callable[[nn.Module], Projection]) -> None:
        self._attention = attention = layer.self_attn
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        self.before = [
            projection(linear) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
        ]
        self.residual = getattr(layer, "residual_multiplier", 1)
        mlp: tuple[nn.Module, ...]
        if hasattr(layer, "shared_mlp"):  # One matrix holds both the gate and the up projection.
            mlp = layer.shared_mlp.input_linear, layer.shared_mlp.output_linear
        else:
            mlp = layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
        self.after = [projection(linear) for linear in (attention.o_proj, *mlp)]

    def __call__(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor] | None,
        tree_layout: Layout,
        **_: Any,
    ) -> Tensor:
        attention, rows = self._attention, hidden[0]
        states = _run(_BeforeAttention, self, self.before, rows)
        query, key, value = (part.view(len(rows), -1, attention.head_dim) for part in states)
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        if position_embeddings and getattr(attention, "use_rope", True):  # Some layers leave positions out.
            cos, sin = (angles.transpose(0, 1) for angles in position_embeddings)
            rotate = _Rotation.apply if torch.is_grad_enabled() else _rotate
            query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        attended = tree_layout.attend(attention.layer_idx, query, key, value, attention.scaling)
        return _run(_AfterAttention, self, self.after, rows, attended.flatten(1)).unsqueeze(0)


def _run(half: Any, layer: FusedLayer, projections: list[Projection], *inputs: Tensor) -> Any:
    if not torch.is_grad_enabled():
        return half.forward(None, layer, *inputs)
    return half.apply(layer, *inputs, *(weight for linear in projections for weight in linear.lora))


class _BeforeAttention(torch.autograd.Function):
    """This half computes queries, keys and values from the layer's input."""

    @staticmethod
    def forward(ctx: Any, layer: FusedLayer, hidden: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        normed = _normalise(layer.norms[0], hidden)
        outputs, narrows = zip(*(linear.forward(normed) for linear in layer.before), strict=True)
        if ctx:
            ctx.layer = layer
            ctx.save_for_backward(hidden, *narrows)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        layer, (hidden, *narrows) = ctx.layer, ctx.saved_tensors
        back, lora = _back_through(layer.norms[0], layer.before, gradients, hidden, narrows)
        return None, back, *lora


class _AfterAttention(torch.autograd.Function):
    """This half computes the layer's output from its input and attention's output."""

    @staticmethod
    def forward(ctx: Any, layer: FusedLayer, hidden: Tensor, attended: Tensor, *_: Tensor) -> Tensor:
        out, *widening, down = layer.after
        middle, out_narrow = out.forward(attended)
        middle = _scaled(middle, layer.residual).add_(hidden)
        normed = _normalise(layer.norms[1], middle)
        wide, narrows = zip(*(projection.forward(normed) for projection in widening), strict=True)
        gates, ups = wide if len(wide) == 2 else wide[0].chunk(2, dim=-1)
        output, down_narrow = down.forward(functional.silu(gates, inplace=not ctx).mul_(ups))
        if ctx:
            ctx.layer = layer
            ctx.save_for_backward(attended, middle, gates, ups, out_narrow, *narrows, down_narrow)
        return _scaled(output, layer.residual).add_(middle)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        attended, middle, gates, ups, out_narrow, *narrows, down_narrow = ctx.saved_tensors
        (out, *widening, down), residual = ctx.layer.after, ctx.layer.residual
        opened = functional.silu(gates)
        at_product, down_lora = down.backward(_scaled(gradient, residual), opened * ups, down_narrow)
        at_ups = opened.mul_(at_product)
        at_gates = torch.ops.aten.silu_backward(at_product.mul_(ups), gates, grad_input=at_product)
        at_wide = (at_gates, at_ups) if len(widening) == 2 else (torch.cat([at_gates, at_ups], dim=-1),)
        at_middle, lora = _back_through(ctx.layer.norms[1], widening, at_wide, middle, narrows)
        at_attended, out_lora = out.backward(
            _scaled(at_middle.add_(gradient), residual), attended, out_narrow
        )
        return None, at_middle, at_attended, *out_lora, *lora, *down_lora


def _scaled(states: Tensor, factor: float) -> Tensor:
    return states if factor == 1 else states * factor


def _mean_square(hidden: Tensor) -> Tensor:
    return torch.linalg.vector_norm(hidden, dim=-1, dtype=torch.float32).square_().div_(hidden.shape[-1])


def _normalise(norm: Any, hidden: Tensor, mean_square: Tensor | None = None) -> Tensor:
    """Apply RMSNorm. A batch norm with a channel for each row scales it in fp32, and makes no fp32 copy."""
    mean_square = _mean_square(hidden) if mean_square is None else mean_square
    unit = functional.batch_norm(
        hidden.unsqueeze(0), torch.zeros_like(mean_square), mean_square, eps=norm.variance_epsilon
    )
    return unit[0].mul_(norm.weight)


def _back_through(
    norm: Any, projections: list[Projection], gradients: tuple[Tensor, ...], hidden: Tensor, narrows: Any
) -> tuple[Tensor, list[Tensor]]:
    """Backpropagate through projections that read one RMSNorm, to its input and their LoRA weights."""
    mean_square = _mean_square(hidden)
    normed, total = _normalise(norm, hidden, mean_square), None
    lora: list[Tensor] = []
    for projection, gradient, narrow in zip(projections, gradients, narrows, strict=True):
        back, at_lora = projection.backward(gradient, normed, narrow)
        total, lora = back if total is None else total.add_(back), lora + at_lora
    assert total is not None
    # It is a layer norm's gradient about a mean of zero, with the term for that mean put back.
    scale, width = mean_square.add_(norm.variance_epsilon).rsqrt_().unsqueeze(1), hidden.shape[-1]
    back, _, _ = torch.ops.aten.native_layer_norm_backward(
        total,
        hidden,
        [width],
        torch.zeros_like(scale),
        scale,
        norm.weight.float(),
        None,
        [True, False, False],
    )
    return back.add_((total @ norm.weight.unsqueeze(1) * scale / width).to(back.dtype)), lora


def _rotate(states: Tensor, cos: Tensor, sin: Tensor, sign: int = 1) -> Tensor:
    rotated, half = states * cos, states.shape[-1] // 2
    sin = sin[..., :half]
    rotated[..., :half].addcmul_(states[..., half:], sin, value=-sign)
    rotated[..., half:].addcmul_(states[..., :half], sin, value=sign)
    return rotated


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _rotate(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _rotate(gradient, cos, sin, -1), None, None
