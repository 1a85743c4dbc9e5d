"""TRL's trainers, made to run two adapters over a prefix tree.

Every private name of TRL or transformers that misstep relies on is in this file and in `PRIVATE`.
"""

import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from misstep.backends.logprobs import token_logprobs
from misstep.backends.model import Model
from misstep.types.sample import Sample

PRIVATE = {
    "_wrap_model": ["self", "model"],
    "_get_per_token_logps_and_entropies": ["self", "model", "input_ids", "attention_mask", "logits_to_keep"],
}
"""These private methods are overridden, and each is listed with its leading parameters."""
MOST_WEIGHT = 2.0


class _Stepwise:
    """One dataset row is one optimiser step, and `gradient` computes that step's whole gradient."""

    train_dataset: Any

    def run(self, gradient: Callable[[dict[str, Any]], float], after_step: Callable[[], bool | None]) -> None:
        """Take every step, or stop early when `after_step` returns True."""

        class Stepped(TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                control.should_training_stop |= bool(after_step())

        self._gradient = gradient
        trainer: Any = self
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Stepped)
        trainer.train()

    def get_train_dataloader(self) -> DataLoader[Any]:
        # Not sharded: every rank sees every step, and takes its own share of the work in it.
        return DataLoader(self.train_dataset, batch_size=1, collate_fn=lambda rows: rows[0])

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        trainer: Any = self
        return torch.tensor(self._gradient(inputs), device=trainer.args.device)

    def _wrap_model(self, model: Any, *_: Any, **__: Any) -> Any:
        # Anything but the model itself keeps accelerate from wrapping it in DDP.
        return model.get_base_model()


def _arguments(model: Model, steps: int) -> dict[str, Any]:
    return {
        "output_dir": tempfile.gettempdir(),  # Nothing is written: misstep saves its own checkpoints.
        "max_steps": steps,
        "use_cpu": model.hardware.device.type == "cpu",
        "bf16": False,  # The weights already have their dtype, and sampling does not autocast.
        "activation_checkpointing": False,
        "max_grad_norm": 0.0,  # Each role is clipped alone.
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }


class Supervised(_Stepwise, SFTTrainer):
    def __init__(self, model: Model, steps: Dataset, optimizers: tuple[Any, Any]) -> None:
        arguments = SFTConfig(
            **_arguments(model, len(steps)), dataset_kwargs={"skip_prepare_dataset": True}, max_length=None
        )
        with warnings.catch_warnings(action="ignore"):
            super().__init__(
                model.peft,
                arguments,
                train_dataset=steps,
                processing_class=model.chat.tokenizer,
                optimizers=optimizers,
            )
        self._model = model

    def imitate(self, rows: Sequence[Sample], total_weight: float) -> float:
        """Add the gradient of these rows' share of a weighted mean cross-entropy."""
        wanted = [[len(row.prompt) + i for i, weight in enumerate(row.weights) if weight] for row in rows]
        logprobs = token_logprobs(self._model, [row.tokens for row in rows], wanted)
        weights = logprobs.new_tensor([weight for row in rows for weight in row.weights if weight])
        loss = -(weights * logprobs).sum() * self.accelerator.num_processes / total_weight
        self.accelerator.backward(loss)
        return loss.item()


class Reinforced(_Stepwise, GRPOTrainer):
    def __init__(
        self, model: Model, steps: Dataset, optimizers: tuple[Any, Any], temperature: float, beta: float
    ) -> None:
        arguments = GRPOConfig(
            **_arguments(model, len(steps)),
            loss_type="dapo",
            router_aux_loss_coef=0.0,  # TRL takes dense Granite 4 for a mixture of experts, by its config.
            temperature=temperature,
            # The least that TRL accepts. Groups are sampled by misstep.
            num_generations=2,
            per_device_train_batch_size=2,
        )
        with warnings.catch_warnings(action="ignore"):
            super().__init__(
                model.peft,
                _scored_elsewhere,
                arguments,
                train_dataset=steps,
                processing_class=model.chat.tokenizer,
                optimizers=optimizers,
            )
        self.current_gradient_accumulation_steps = 1
        self.beta = beta  # Set late: given to the constructor, it looks for an adapter named "default".
        self._model = model
        self.use_vllm = False

    def correct_for_sampler(self) -> None:
        """Weight each token by its trainer's probability over its sampler's, up to a limit, and clip none.

        Another engine's kernels give other probabilities, and clipping would drop such tokens from one side.
        """
        self.use_vllm = self.vllm_importance_sampling_correction = True
        self.vllm_importance_sampling_mode = "token_truncate"
        self.vllm_importance_sampling_clip_min, self.vllm_importance_sampling_clip_max = None, MOST_WEIGHT

    def reinforce(
        self, rows: Sequence[Sample], total_tokens: int, reference: Sequence[Sequence[float]] = ()
    ) -> tuple[float, list[float]]:
        """Add the gradient of TRL's loss on these rows.

        Returns the loss, and for each trained token how far its log-probability is from the sampler's.
        """

        def padded(values: Sequence[Sequence[float]], side: str = "right") -> Tensor:
            tensors = [torch.tensor(row, device=self._model.hardware.device) for row in values]
            return pad_sequence(tensors, batch_first=True, padding_side=side)

        # The pad token is also end-of-text in many small models, so masks come from lengths.
        inputs = {
            "prompt_ids": padded([row.prompt for row in rows], "left"),
            "prompt_mask": padded([[1] * len(row.prompt) for row in rows], "left"),
            "completion_ids": padded([row.ids for row in rows]),
            "completion_mask": padded([[1] * len(row.ids) for row in rows]),
            "advantages": padded([row.weights for row in rows]),
            "old_per_token_logps": padded([row.logprobs or [math.nan] * len(row.ids) for row in rows]),
            "num_items_in_batch": torch.tensor(float(total_tokens), device=self._model.hardware.device),
        }
        if self.beta:
            inputs["ref_per_token_logps"] = padded(reference)
        # Without a KL term, a token with no advantage adds nothing, and need not reach the output head.
        self._wanted = inputs["completion_mask"].bool() if self.beta else inputs["advantages"] != 0
        inputs["tool_mask"] = self._wanted.long()
        self._old = inputs["old_per_token_logps"]
        sampled = self._wanted & ~self._old.isnan()
        if self.use_vllm:
            inputs["sampling_per_token_logps"] = inputs.pop("old_per_token_logps").clone()
        with _alone(self.accelerator):
            loss = self.compute_loss(self.model, inputs)
        if loss.requires_grad:
            self.accelerator.backward(loss)
        for metrics in self._metrics.values():
            metrics.clear()
        return loss.item(), (self._logprobs - self._old)[sampled].abs().tolist()

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **_: Any
    ) -> tuple[Tensor, Tensor, None]:
        # TRL wants entropies only for metrics of its own, which are not kept.
        logprobs = entropies = torch.zeros(self._wanted.shape, device=input_ids.device)
        if self._wanted.any():
            sequences = [
                ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)
            ]
            starts = attention_mask[:, :-logits_to_keep].sum(dim=1)
            wanted = [
                (start + row.nonzero()[:, 0]).tolist()
                for start, row in zip(starts, self._wanted, strict=True)
            ]
            chosen = token_logprobs(self._model, sequences, wanted, self.temperature)
            logprobs = logprobs.masked_scatter(self._wanted, chosen)
        self._logprobs = logprobs.detach()
        self._old.copy_(self._old.where(~self._old.isnan(), self._logprobs))  # TRL reads them after this.
        return logprobs, entropies, None


@contextmanager
def _alone(accelerator: Any) -> Iterator[None]:
    """Keep TRL's loss from talking to the other ranks, so that each can split its rows freely.

    It talks to them only for its metrics.
    """
    accelerator.gather = accelerator.reduce = lambda tensor, **_: tensor
    try:
        yield
    finally:
        del accelerator.gather, accelerator.reduce


def _scored_elsewhere(**_: Any) -> list[float]:
    raise AssertionError("TRL requires a reward function, but episodes arrive already scored")
