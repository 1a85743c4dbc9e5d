"""GGUF files for llama.cpp, whose packaged builds come with no converter."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

from misstep.core.errors import UserError

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
SMOLLM_SPLITS = ["Digits", "ByteLevel"]


def write_adapter(folder: Path, config: Any, path: Path) -> None:
    settings = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
    writer = _writer(path, config)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    scale = math.sqrt(settings["r"]) if settings.get("use_rslora") else 1.0
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, settings["lora_alpha"] * scale)
    weights = load_file(folder / "adapter_model.safetensors")
    _finish(writer, ((_name(k, config), _turned(k, w, config)) for k, w in weights.items()), "float32")


def read_adapter(path: Path, keys: Iterable[str], config: Any) -> dict[str, torch.Tensor]:
    """Read a GGUF adapter's weights, under PEFT's names."""
    stored = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    return {key: _turned(key, stored[_name(key, config)], config, back=True) for key in keys}


def can_write_base(config: Any, tokenizer: Any) -> bool:
    """Return whether this is a Llama with SmolLM's tokenizer. Others need llama.cpp's own script."""
    splits = json.loads(tokenizer.backend_tokenizer.to_str()).get("pre_tokenizer") or {}
    is_smollm = [split["type"] for split in splits.get("pretokenizers", [])] == SMOLLM_SPLITS
    is_plain = config.rope_parameters.get("rope_type", "default") == "default"
    return config.model_type == "llama" and is_plain and (is_smollm or "SmolLM" in config.name_or_path)


def write_base(model: Any, tokenizer: Any, path: Path, dtype: str = "float32") -> None:
    config = model.config
    writer = _writer(path, config)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokens = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
    kinds = dict.fromkeys(tokenizer.added_tokens_decoder, gguf.TokenType.CONTROL)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(index, gguf.TokenType.NORMAL) for index in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    _finish(writer, ((_name(k, config), _turned(k, w, config)) for k, w in model.named_parameters()), dtype)


def _writer(path: Path, config: Any) -> gguf.GGUFWriter:
    if config.model_type not in ARCHITECTURES:
        raise UserError(
            f"misstep writes GGUF for {', '.join(ARCHITECTURES)}, not {config.model_type}. Export as peft, "
            "and use llama.cpp's convert_lora_to_gguf.py."
        )
    return gguf.GGUFWriter(path, config.model_type)


def _name(key: str, config: Any) -> str:
    layer, _, half = key.removeprefix("base_model.model.").removesuffix(".weight").partition(".lora_")
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    if not (name := names.get_name(layer)) or half not in ("", "A", "B"):
        raise UserError(f"GGUF has no place for `{key}`. Export as merged, and convert that with llama.cpp.")
    return f"{name}.weight" + (f".lora_{half.lower()}" if half else "")


def _turned(key: str, weight: torch.Tensor, config: Any, back: bool = False) -> torch.Tensor:
    """Reorder a Llama's query or key rows for llama.cpp or, with `back`, for transformers.

    llama.cpp rotates neighbouring pairs, where transformers pairs the two halves of a head.
    """
    if config.model_type != "llama" or "lora_A" in key or not ("q_proj" in key or "k_proj" in key):
        return weight
    half = config.head_dim // 2
    return weight.unflatten(0, (-1, half, 2) if back else (-1, 2, half)).transpose(1, 2).flatten(0, 2)


def _finish(writer: gguf.GGUFWriter, tensors: Iterable[tuple[str, torch.Tensor]], dtype: str) -> None:
    for name, weight in tensors:
        halved = dtype == "bfloat16" and weight.dim() == 2
        kind = gguf.GGMLQuantizationType.BF16 if halved else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(weight.detach().float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
