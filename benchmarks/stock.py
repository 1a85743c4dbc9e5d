"""Stock TRL's side: `GRPOTrainer` as it ships, with the same loss and the same grader."""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import stock_tools
import torch
import transformers
from datasets import Dataset
from peft import PeftModel
from trl import GRPOConfig, GRPOTrainer
from turns import Gate, now
from workloads import Workload, prompts_for, tasks_at

from misstep.agents.spec import RolloutSpec
from misstep.backends.hardware import choose_hardware, release_memory
from misstep.types.episode import PLANNER, Turn

FASTEST = {
    "cpu": {"per_device_train_batch_size": 1, "pad_to_multiple_of": None},
    "cuda": {"per_device_train_batch_size": 16},
}
"""The CPU's were measured, as docs/speed.md says. The GPU's leave room on a small card."""
TIE_BREAK = 1e-3
"""With this, even a flat group has a gradient to compare. Stock TRL's work is the same with or without."""


def run(gate: Gate, workload: Workload, steps: int, settings: dict[str, Any], saved: Path) -> None:
    """Its first batch and that batch's gradient are written to `saved`."""
    runner = workload.runner()
    config, hardware = runner.config, choose_hardware(runner.config.runtime)
    tasks = [task for step in range(steps) for task in tasks_at(runner, step)]
    prompts, tokenizer = prompts_for(runner, tasks), transformers.AutoTokenizer.from_pretrained(config.model)
    schemas, factory, limits = (
        prompts[0][0].get("tools"),
        None,
        {"max_completion_length": config.agent.max_plan_tokens},
    )
    if workload.is_real_size:
        names = [schema["function"]["name"] for schema in schemas]
        factory = stock_tools.environment(names, config.agent.max_result_chars)
        tokenizer.response_template = stock_tools.response_template()
        limits = {
            "max_completion_length": stock_tools.COMPLETION_TOKENS,
            "generation_kwargs": {"max_new_tokens": config.agent.max_plan_tokens},
            "max_tool_calling_iterations": config.agent.max_turns - 1,
        }
        if hardware.device.type == "cpu":  # The keys of a whole step's episodes would take 15 GB.
            limits["steps_per_generation"] = config.train.num_generations
    plain = [[{key: entry[key] for key in ("role", "content")} for entry in prompt] for prompt in prompts]
    dataset = Dataset.from_dict({"prompt": plain, "index": range(len(tasks))})
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model, dtype=hardware.dtype)
    model = PeftModel.from_pretrained(base, workload.adapter, is_trainable=True)
    found: defaultdict[str, float] = defaultdict(float)
    rollouts, rows = config.train.tasks_per_step * config.train.num_generations, []

    def reward(completions: Any, completion_ids: Any, index: list[int], **_: Any) -> list[float]:
        scripts = [
            stock_tools.turns_in(reply)
            if factory
            else [Turn(role=PLANNER, text=reply[0]["content"], cut=ids[-1] != tokenizer.eos_token_id)]
            for reply, ids in zip(completions, completion_ids, strict=True)
        ]
        jobs = [
            RolloutSpec(tasks[i], script=script, max_turns=1)
            for i, script in zip(index, scripts, strict=True)
        ]
        rewards = [
            runner.rubric.total(episode.attempts[0].rewards[PLANNER]) for episode in runner.run(jobs, {})
        ]
        found["reward"] += sum(rewards) / rollouts
        found["replies"] += sum(entry["role"] == "assistant" for reply in completions for entry in reply)
        return [reward + TIE_BREAK * (place % 2) for place, reward in enumerate(rewards)]

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            start = now()
            release_memory()  # As misstep does, since neither phase can reuse the other's freed blocks.
            batch = super()._generate_and_score_completions(inputs)
            release_memory()
            found["sample"] += now() - start
            rows.extend(_rows(batch, len(inputs) / rollouts))
            found["tokens"] += int(batch["num_items_in_batch"])
            if factory:
                print(f"stock has sampled {len(rows)} episodes", flush=True)
            return batch

    class InTurn(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            gate.ready()

        def on_pre_optimizer_step(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            if not state.global_step:
                gradient = torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad])
                torch.save({"rows": rows, "gradient": gradient}, saved)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            gate.done(**found)
            found.clear()

    settings = {"activation_checkpointing": False, "bf16": False, **FASTEST[hardware.device.type], **settings}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = GRPOConfig(
            scratch,
            use_cpu=hardware.device.type == "cpu",
            gradient_accumulation_steps=rollouts // settings["per_device_train_batch_size"],
            num_generations=config.train.num_generations,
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
            **limits | settings,
        )
        trainer = Timed(
            model,
            reward,
            arguments,
            dataset,
            processing_class=tokenizer,
            callbacks=[InTurn()],
            environment_factory=factory,
        )
        if factory:  # The schemas that misstep shows, in place of ones made from docstrings.
            trainer.tools = trainer._env_tools[None] = schemas
        trainer.train()


def _rows(batch: dict[str, Any], share: float) -> list[tuple[list[int], list[int], list[float]]]:
    """Return each episode's prompt, its rest, and each of the rest's tokens' share of the loss."""
    prompts, rests = batch["prompt_mask"].bool(), batch["completion_mask"].bool()
    weights = (
        batch.get("tool_mask", rests) * batch["advantages"][:, None] * share / batch["num_items_in_batch"]
    )
    return [
        (
            batch["prompt_ids"][n][prompts[n]].tolist(),
            batch["completion_ids"][n][rests[n]].tolist(),
            weights[n][rests[n]].tolist(),
        )
        for n in range(len(prompts))
    ]
