"""What a model's config says of its shape. One that also reads images has a config for its text alone."""

import re
from typing import Any

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def head_shape(base: Any) -> tuple[int, int]:
    """Return the number of key heads, and each one's width."""
    config = base.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return heads, getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def key_bytes(base: Any) -> int:
    """Return the size of one token's keys and values."""
    heads, width = head_shape(base)
    return 2 * base.config.get_text_config().num_hidden_layers * heads * width * base.dtype.itemsize


def sliding_window(base: Any) -> tuple[int, set[int]]:
    """Return the window's size, or 0, and the layers that attend only within it."""
    config = base.config.get_text_config()
    size = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    layers = {layer for layer, kind in enumerate(kinds) if size and kind == "sliding_attention"}
    return size if layers else 0, layers


def has_only_attention(base: Any) -> bool:
    """Return whether tokens mix only by whole or sliding attention, with no recurrence or convolution."""
    return set(getattr(base.config.get_text_config(), "layer_types", None) or ()) <= ATTENTION_LAYERS


def outside_text(base: Any) -> str | None:
    """Return a pattern for the modules that text never passes through, such as a vision tower's."""
    if base.config.get_text_config() is base.config:
        return None
    used = base.get_decoder(), base.get_output_embeddings()
    names = (re.escape(name) for name, module in base.named_modules() if module in used)
    return f"(?!{'|'.join(names)}).*"
