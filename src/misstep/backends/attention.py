"""Attention over a prefix tree, plugged into transformers' own models through `AttentionInterface`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from misstep.backends.architecture import sliding_window
from misstep.backends.blocks import Blocks
from misstep.backends.flex import TreeMask
from misstep.backends.key_store import KeyStore
from misstep.backends.spans import Spans
from misstep.backends.stems import Stem
from misstep.backends.tree import Tree

NAME = "misstep_tree"

# cuDNN plans its attention again for each new shape, and nearly every pass over a tree has one.
torch.backends.cuda.enable_cudnn_sdp(False)


@dataclass
class Layout:
    """This says which keys each query sees. It is built once for a forward pass, and serves every layer."""

    nodes: Tensor
    whole: Blocks | Spans
    near: Blocks | None = None
    """This serves the `windowed` layers, once a path is longer than their window."""
    windowed: Collection[int] = ()
    store: KeyStore | None = None
    stems: Sequence[Stem] = ()
    """The stems come before the tree's roots."""
    growing: Stem | None = None
    """This is the stem that the pass computes, which is told each layer's keys and values."""

    @classmethod
    def of(
        cls,
        base: Any,
        tree: Tree,
        nodes: Sequence[int],
        is_long: bool = False,
        store: KeyStore | None = None,
        stems: Sequence[Stem] = (),
        growing: Stem | None = None,
    ) -> "Layout":
        """Lay out the queries at `nodes`. With stems, the paths must count as long."""
        device, held = base.device, sum(len(stem.hidden) for stem in stems)
        whole = (
            Spans.of(tree, nodes, len(stems), gathers=store is not None)
            if is_long
            else Blocks.of(tree.paths(nodes), device)
        )
        window, windowed = sliding_window(base)
        is_beyond = 0 < window <= held + max(tree.depths[node] for node in nodes)
        near = Blocks.of(tree.paths(nodes, window, held), device) if is_beyond else None
        return cls(torch.tensor(nodes, device=device), whole, near, windowed, store, tuple(stems), growing)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attend to each query's ancestors. The inputs and the output are [tokens, heads, width]."""
        if self.store:
            key, value = self.store.update(layer, self.nodes, key, value)
        if self.growing:
            self.growing.note(layer, key, value)
        held = [stem.layers[layer] for stem in self.stems]
        if self.near and layer in self.windowed:
            if held:
                key, value = (torch.cat(parts) for parts in zip(*held, (key, value), strict=True))
            return self.near.attend(query, key, value, scale)
        if isinstance(self.whole, Spans):
            return self.whole.attend(query, (key, value, *chain(*held)), scale)
        return self.whole.attend(query, key, value, scale)


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_layout: Layout | TreeMask,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if isinstance(tree_layout, TreeMask):
        return tree_layout.attend(query, key, value, scaling), None
    # The whole tree is one row of the batch: [1, heads, tokens, width] becomes [tokens, heads, width].
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return tree_layout.attend(module.layer_idx, query, key, value, scaling).unsqueeze(0), None


AttentionInterface.register(NAME, tree_attention)


@contextmanager
def switched_on(config: Any) -> Iterator[None]:
    """Make this config's model attend over the `tree_layout` that it is given, within the block."""
    plain, config._attn_implementation = config._attn_implementation, NAME
    try:
        yield
    finally:
        config._attn_implementation = plain


def logits(base: Any, hidden: Tensor) -> Tensor:
    """Apply the output head. Granite divides its logits, and dividing the head's input is cheaper."""
    scaling = getattr(base.config, "logits_scaling", 1)
    return base.get_output_embeddings()(hidden if scaling == 1 else hidden / scaling)


def decode(base: Any, tokens: Sequence[int], depths: Sequence[int], layout: Layout | TreeMask) -> Tensor:
    """Run the decoder, and return each token's last hidden state."""
    ids, positions = (torch.tensor([row], device=base.device) for row in (tokens, depths))
    with switched_on(base.config.get_text_config()):
        output = base.get_decoder()(
            input_ids=ids, position_ids=positions, use_cache=False, tree_layout=layout
        )
    return output.last_hidden_state[0]
