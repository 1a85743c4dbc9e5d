"""Stock TRL's side: `GRPOTrainer` as it ships, with the same loss and the same grader."""

import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import PeftModel
from trl import GRPOConfig, GRPOTrainer
from turns import Gate, now
from workloads import Workload, prompts_for, tasks_at

from misstep.agents.spec import RolloutSpec
from misstep.backends.hardware import choose_hardware
from misstep.types.episode import PLANNER, Turn

FASTEST = {
    "cpu": {"per_device_train_batch_size": 1, "pad_to_multiple_of": None},
    "cuda": {"per_device_train_batch_size": 16},
}
"""The CPU's were measured, as docs/speed.md says. The GPU's are a guess."""


def run(gate: Gate, workload: Workload, steps: int, settings: dict[str, Any], saved: Path) -> None:
    """Its first batch and that batch's gradient are written to `saved`."""
    runner = workload.runner()
    config, hardware = runner.config, choose_hardware(runner.config.runtime)
    tasks = [task for step in range(steps) for task in tasks_at(runner, step)]
    prompts = Dataset.from_dict({"prompt": prompts_for(runner, tasks), "index": range(len(tasks))})
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model, dtype=hardware.dtype)
    model = PeftModel.from_pretrained(base, workload.adapter, is_trainable=True)
    found: dict[str, Any] = {}

    def reward(completions: Any, completion_ids: Any, index: list[int], **_: Any) -> list[float]:
        turns = [
            Turn(role=PLANNER, text=reply[0]["content"], cut=ids[-1] != tokenizer.eos_token_id)
            for reply, ids in zip(completions, completion_ids, strict=True)
        ]
        jobs = [
            RolloutSpec(tasks[i], script=[turn], max_turns=1) for i, turn in zip(index, turns, strict=True)
        ]
        rewards = [
            runner.rubric.total(episode.attempts[0].rewards[PLANNER]) for episode in runner.run(jobs, {})
        ]
        found["reward"] = fmean(rewards)
        return rewards

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            start = now()
            self.batch = super()._generate_and_score_completions(inputs)
            found["sample"] = now() - start
            return self.batch

    class InTurn(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            gate.ready()

        def on_pre_optimizer_step(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            if not state.global_step:
                gradient = torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad])
                torch.save({"rows": _rows(trainer.batch), "gradient": gradient}, saved)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            gate.done(**found)

    settings = {"activation_checkpointing": False, "bf16": False, **FASTEST[hardware.device.type], **settings}
    rollouts = config.train.tasks_per_step * config.train.num_generations
    with tempfile.TemporaryDirectory() as scratch:
        arguments = GRPOConfig(
            scratch,
            use_cpu=hardware.device.type == "cpu",
            gradient_accumulation_steps=rollouts // settings["per_device_train_batch_size"],
            num_generations=config.train.num_generations,
            max_completion_length=config.agent.max_plan_tokens,
            temperature=config.train.temperature,
            chat_template_kwargs={"enable_thinking": False},
            loss_type="dapo",
            scale_rewards="none",
            learning_rate=config.train.learning_rate,
            max_grad_norm=0.0,
            max_steps=steps,
            shuffle_dataset=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        trainer = Timed(model, reward, arguments, prompts, processing_class=tokenizer, callbacks=[InTurn()])
        trainer.train()


def _rows(batch: dict[str, Any]) -> list[tuple[list[int], list[int], float]]:
    prompts, replies = (
        [
            ids[mask.bool()].tolist()
            for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)
        ]
        for part in ("prompt", "completion")
    )
    return list(zip(prompts, replies, batch["advantages"].tolist(), strict=True))
