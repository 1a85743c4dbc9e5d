"""The base model with its named LoRA adapters, and a forward pass over a prefix tree."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from misstep.backends.architecture import has_only_attention, outside_text, sliding_window
from misstep.backends.attention import Layout, decode, logits
from misstep.backends.chat import Chat
from misstep.backends.flex import TreeMask
from misstep.backends.fused import fusable
from misstep.backends.hardware import Hardware, choose_hardware
from misstep.backends.key_store import KeyStore
from misstep.backends.packed import standing_in
from misstep.backends.spans import LONG_PATH
from misstep.backends.stand_ins import StandIns
from misstep.backends.stems import Stem
from misstep.backends.tree import Tree
from misstep.backends.trials import try_flex, try_fused, try_prefix_cache, try_tree
from misstep.config.schema import Lora, Runtime
from misstep.core.errors import UserError, is_out_of_memory
from misstep.core.keys import digest
from misstep.core.values import one_line, shorten

WEIGHTS = "adapter_model.safetensors"
log = logging.getLogger(__name__)


class Model:
    """An adapter is named by a string, and None names the bare base model."""

    def __init__(self, name: str, revision: str | None, runtime: Runtime) -> None:
        self.name, self.runtime = name, runtime
        self.base, tokenizer, self.hardware = _load(name, revision, runtime)
        self.base.to(self.hardware.device).eval().requires_grad_(False)
        self.revision: str | None = _commit_of(name, revision)
        samples = (weight.flatten()[:64].bfloat16().tolist() for weight in self.base.parameters())
        self.fingerprint = digest(*samples)
        """This hashes a little of every weight, and is the same in fp32 and bf16."""
        stop_ids = self.base.generation_config.eos_token_id
        self.chat = Chat(tokenizer, stop_ids if isinstance(stop_ids, list) else [])
        self.context = runtime.max_context or getattr(
            self.base.config.get_text_config(), "max_position_embeddings", 2048
        )
        self.peft: Any = None
        may_branch = runtime.prefix_tree and has_only_attention(self.base)
        self.uses_tree = may_branch and self._passes(try_tree(self.base), "the prefix tree")
        self.uses_prefix_cache = not self.uses_tree and self._passes(
            try_prefix_cache(self.base), "a prefix cache"
        )
        may_flex = self.uses_tree and runtime.flex_attention and self.hardware.device.type == "cuda"
        may_flex = may_flex and not 0 < sliding_window(self.base)[0] < self.context
        self.uses_flex = may_flex and self._passes(try_flex(self.base), "FlexAttention")
        fused = fusable(self.base) if self.uses_tree else []
        fused = fused if fused and self._passes(try_fused(self.base), "fused layers") else []
        self._stand_ins = StandIns(self.base, self.uses_tree, fused, runtime.activation_checkpointing)
        self.tree_tokens = runtime.tree_tokens
        """This budget is lowered whenever a training pass runs out of memory."""
        self.stems: list[Stem] = []
        """The stems make up the prefix that is being held, from its start."""

    def check_same(self, fingerprint: str, trained: Path) -> None:
        """Refuse weights other than those that something was trained on, if it says which they were."""
        if fingerprint and fingerprint != self.fingerprint:
            raise UserError(
                f"{self.name} does not have the weights that {trained} was trained on, so its adapters would "
                "not fit. Set `model` or `revision` to those weights, or train again."
            )

    def add_adapter(self, name: str, lora: Lora, seed: int) -> None:
        torch.manual_seed(int(digest(seed, name), 16))
        config = LoraConfig(
            r=lora.r,
            lora_alpha=lora.alpha,
            target_modules=lora.target_modules,
            exclude_modules=outside_text(self.base),
            task_type="CAUSAL_LM",
        )
        try:
            self._attach(name, config)
        except ValueError as error:
            raise UserError(f"`lora.target_modules` does not fit {self.name}: {error}") from None

    def load_adapter(self, name: str, folder: Path) -> None:
        """Load `folder` as `name`. Whether other adapters are frozen stays as it was."""
        try:
            weights = load_file(folder / WEIGHTS)
            if not (self.peft and name in self.peft.peft_config):
                self._attach(name, LoraConfig.from_pretrained(str(folder)))
            if weights.keys() != self._weights(name).keys():
                raise ValueError("its layers are not this model's")
            set_peft_model_state_dict(self.peft, weights, adapter_name=name)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise UserError(
                f"{folder}: not a whole adapter for {self.name} ({shorten(one_line(str(error)), 200)}). "
                "Restore it from a copy, or export it again."
            ) from None
        self.drop_merged()

    def save_adapter(self, name: str, folder: Path) -> None:
        config = self.peft.peft_config[name]
        config.base_model_name_or_path, config.revision = self.name, self.revision
        config.save_pretrained(str(folder))
        # Written by Python, so that a full disk is an OSError.
        (folder / WEIGHTS).write_bytes(save(self._weights(name), metadata={"format": "pt"}))

    def reset_adapter(self, name: str, seed: int) -> None:
        torch.manual_seed(int(digest(seed, name), 16))
        for layer in self.layers(name):
            layer.reset_lora_parameters(name, True)
        self.drop_merged()

    def copy_adapter(self, source: str, target: str) -> None:
        set_peft_model_state_dict(self.peft, self._weights(source), adapter_name=target)
        self.drop_merged()

    def parameters(self, name: str) -> list[nn.Parameter]:
        return [p for key, p in self.base.named_parameters() if "lora_" in key and name in key.split(".")]

    def layers(self, name: str) -> list[Any]:
        """Return the linear layers that an adapter is on."""
        return [m for m in self.base.modules() if isinstance(m, LoraLayer) and name in m.lora_A]

    def drop_merged(self) -> None:
        """Free sampling's copies of the weights. Call it whenever an adapter's weights change."""
        self._stand_ins.drop_merged()

    @contextmanager
    def using(self, adapter: str | None, sampling: bool = False) -> Iterator[None]:
        """Run with one adapter. Run backward inside the block too."""
        if adapter and adapter != self.peft.active_adapter and not self._stand_ins.merges(adapter, sampling):
            with self._keeping_frozen():
                self.peft.set_adapter(adapter)
        with ExitStack() as held:
            if self.peft and not adapter:
                held.enter_context(self._keeping_frozen())
                held.enter_context(self.peft.disable_adapter())
            held.enter_context(standing_in(self._stand_ins.forwards(adapter, sampling)))
            yield

    def is_long(self, tokens: int) -> bool:
        """Return whether a path of this many tokens is attended to in spans, and shared between pieces."""
        return self.uses_tree and self.hardware.device.type == "cpu" and tokens > LONG_PATH

    @contextmanager
    def holding(self, tokens: Sequence[int]) -> Iterator[None]:
        """Compute these tokens once, as the start of every tree in the block. Their backward pass ends it."""
        if not tokens:
            yield
            return
        tree, stem = Tree(), Stem()
        tree.add(tokens)
        stem.hidden = stem.cut(self._below_stems(tree, stem))
        self.stems.append(stem)
        try:
            yield
        finally:
            self.stems.pop()
        stem.backward()

    @property
    def held_tokens(self) -> int:
        return sum(len(stem.hidden) for stem in self.stems)

    def hidden(self, tree: Tree) -> Tensor:
        """Return each node's last hidden state. The sequences must have been added in sorted order."""
        if self.stems or self.is_long(max(tree.depths) + 1):
            return self._below_stems(tree)
        if self.uses_flex and torch.is_grad_enabled():
            return decode(self.base, tree.tokens, tree.depths, TreeMask.of(tree, self.hardware.device))
        return decode(self.base, tree.tokens, tree.depths, Layout.of(self.base, tree, range(len(tree))))

    def hidden_of(self, nodes: Sequence[int], tree: Tree, store: KeyStore) -> Tensor:
        """Return these nodes' last hidden states, and add their keys to their ancestors' in the store."""
        tokens, depths = ([values[node] for node in nodes] for values in (tree.tokens, tree.depths))
        is_long = store.is_by_head or self.is_long(max(depths) + 1)
        return decode(self.base, tokens, depths, Layout.of(self.base, tree, nodes, is_long, store))

    def read(self, sequences: Sequence[list[int]]) -> None:
        """Run one forward pass over the sequences, for hooks to watch."""
        tree = Tree()
        for sequence in sorted(sequences):
            tree.add(sequence)
        if self.uses_tree:
            self.logits(self.hidden(tree)[-1:])
        else:  # Much like the sequences end to end, with what they share read once.
            self.base(torch.tensor([tree.tokens[: self.context]], device=self.base.device), logits_to_keep=1)

    @property
    def head(self) -> nn.Module:
        """Return the output head. It is looked up each time, since an adapter may have been put on it."""
        return self.base.get_output_embeddings()

    def logits(self, hidden: Tensor) -> Tensor:
        return logits(self.base, hidden).float()

    def _below_stems(self, tree: Tree, growing: Stem | None = None) -> Tensor:
        layout = Layout.of(self.base, tree, range(len(tree)), True, stems=self.stems, growing=growing)
        start = self.held_tokens
        return decode(self.base, tree.tokens, [start + depth for depth in tree.depths], layout)

    def _attach(self, name: str, config: LoraConfig) -> None:
        with self._keeping_frozen():
            if self.peft is None:
                self.peft = get_peft_model(self.base, config, adapter_name=name)
            else:
                self.peft.add_adapter(name, config)
        for parameter in self.parameters(name):
            parameter.data = parameter.data.float()  # Small updates vanish in bf16.
            parameter.requires_grad_(False)

    def _weights(self, name: str) -> dict[str, Tensor]:
        weights = get_peft_model_state_dict(self.peft, adapter_name=name, save_embedding_layers=False)
        return {key: tensor.cpu().contiguous() for key, tensor in weights.items()}

    @contextmanager
    def _keeping_frozen(self) -> Iterator[None]:
        """Restore which weights are frozen, which PEFT changes when it adds or chooses an adapter."""
        before = [(parameter, parameter.requires_grad) for parameter in self.base.parameters()]
        try:
            yield
        finally:
            for parameter, trainable in before:
                parameter.requires_grad_(trainable)

    def _passes(self, problem: str, path: str) -> bool:
        if problem:
            log.warning("%s cannot use %s (%s), so a slower path is used.", self.name, path, problem)
        return not problem


def _commit_of(name: str, revision: str | None) -> str | None:
    """Return the Hub commit that was loaded, which names the cache's folder. A local model has none."""
    file = None if Path(name).is_dir() else try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(file).parent.name if isinstance(file, str) else revision


def _load(name: str, revision: str | None, runtime: Runtime) -> tuple[Any, Any, Hardware]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        config = transformers.AutoConfig.from_pretrained(name, revision=revision)
        hardware = choose_hardware(runtime, config.get_text_config().hidden_size)
        base = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=hardware.dtype
        )
        return base, tokenizer, hardware
    except Exception as error:  # The Hub client, JSON and safetensors each raise their own kinds.
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        raise UserError(
            f"`model`: cannot load `{name}` ({shorten(one_line(str(error)), 160)}). Give a causal language "
            "model's Hugging Face name, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a local folder."
        ) from None
