"""Writing each format's weights, and checking that what was written behaves as the trained model does."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict

from misstep.backends.completions import Completion
from misstep.backends.formats import load_chat
from misstep.backends.model import Model
from misstep.backends.sampler import Sampler
from misstep.bundle import Manifest
from misstep.config.schema import Runtime
from misstep.core.errors import UserError
from misstep.types import probes
from misstep.types.episode import Prompt

ROUNDING, SHARE = 2e-3, 0.02
"""An export may differ by rounding, or by this share of what the adapter itself changes."""
LAST_TOKENS = 16
Sample = tuple[Prompt, str]
"""A sample is a prompt and a reply."""


class Reference(NamedTuple):
    """This is what the trained model gives some texts, kept so that the model itself can be let go."""

    texts: list[list[int]]
    logprobs: torch.Tensor
    effect: float
    """This is the most that the adapter changes a log-probability."""


def load_trained(bundle: Path, manifest: Manifest) -> Model:
    runtime = Runtime(device="cpu", dtype="float32", prefix_tree=False)
    trained = Model(manifest.model, manifest.revision, runtime)
    trained.check_same(manifest.base_weights, bundle)
    for role in manifest.roles:
        trained.load_adapter(role, bundle / role)
    return trained


def probe(trained: Model, prompt: Prompt, roles: Sequence[str]) -> probes.Probe:
    sampler, replies = Sampler(trained), {}
    for adapter in (*roles, None):
        sampler.sample(adapter, [completion := Completion(trained.chat.encode(prompt), probes.TOKENS)])
        replies[adapter or probes.BASE] = trained.chat.decode(completion.ids)
    return probes.Probe(prompt=prompt, replies=replies)


def reference(trained: Model, role: str, samples: Sequence[Sample]) -> Reference:
    chat = trained.chat
    texts = [chat.encode(prompt) + chat.encode_reply(reply) for prompt, reply in samples]
    with trained.using(role):
        expected = _logprobs(trained.base, texts)
    with trained.using(None):
        return Reference(texts, expected, float((_logprobs(trained.base, texts) - expected).abs().max()))


def write_weights(
    kind: str, folder: Path, adapter: Path, manifest: Manifest, trained: Reference
) -> dict[str, float]:
    """Write a role's weights. Return their largest `gap` from the trained model, and its `effect`."""
    gc.collect()  # PEFT's models refer to themselves, and two would not fit where one does.
    tokenizer = load_chat(manifest.model, manifest.revision)[0].tokenizer
    exported = _exported(kind, folder, adapter, manifest, tokenizer)
    gap = float((_logprobs(exported, trained.texts) - trained.logprobs).abs().max())
    if not gap <= max(ROUNDING, SHARE * trained.effect):
        raise UserError(
            f"The exported {adapter.name} differs from the trained one by {gap:.3g} in log-probability, so "
            "nothing was written. Export in another format."
        )
    return {"gap": gap, "effect": trained.effect}


def _exported(kind: str, folder: Path, adapter: Path, manifest: Manifest, tokenizer: Any) -> Any:
    """Write a role in the given format, and return it as plain transformers and PEFT read it back."""
    load, role = transformers.AutoModelForCausalLM.from_pretrained, adapter.name
    base = load(manifest.model, revision=manifest.revision, dtype=torch.float32)
    if kind == "merged":  # In fp32: a lower precision would round the adapter away.
        PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(folder / "merged" / role)
        tokenizer.save_pretrained(folder / "merged" / role)
        del base
        gc.collect()
        return load(folder / "merged" / role, dtype="auto")  # As its config tells any other loader to.
    if kind != "gguf":
        return PeftModel.from_pretrained(base, folder / role)
    from misstep.export import gguf

    gguf.write_adapter(adapter, base.config, path := folder / f"{role}.gguf")
    if not (folder / "base.gguf").exists() and gguf.can_write_base(base.config, tokenizer):
        gguf.write_base(base, tokenizer, folder / "base.gguf")
    model = PeftModel.from_pretrained(base, adapter)
    keys = get_peft_model_state_dict(model, save_embedding_layers=False)
    set_peft_model_state_dict(model, gguf.read_adapter(path, keys, base.config))
    return model


@torch.inference_mode()
def _logprobs(model: Any, texts: Sequence[list[int]]) -> torch.Tensor:
    outputs = (model(input_ids=torch.tensor([ids]), logits_to_keep=LAST_TOKENS).logits[0] for ids in texts)
    return torch.cat([logits.float().log_softmax(-1) for logits in outputs])
