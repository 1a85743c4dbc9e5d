"""The peak GPU memory of a warm start and an RL step of a recipe, on random weights of its model's shape.

Only the model's config and tokenizer are downloaded. Random weights write to the limit on tokens, and a KL
term keeps every sample in the training pass. The last line printed is JSON.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from misstep.cli.main import main as misstep
from misstep.config.reader import read_config

SHORT = [
    "train.max_steps=1",
    "train.beta=0.01",
    "train.resamples=0",
    "agent.max_plan_tokens=80",
    "agent.max_reflection_tokens=72",
    "agent.max_attempts=2",
    "warm_start.epochs=1",
    "warm_start.critic_examples=24",
    "warm_start.checklist_examples=24",
    "eval.max_dev_tasks=0",
    "eval.max_tasks=2",
    "eval.controls=[]",
    "eval.broken_plans=0",
    "wandb.mode=disabled",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gib", type=float, help="the most that torch may take, to stand for a smaller card")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Install a CUDA build.")
    overrides = [*SHORT, *arguments.overrides]
    if arguments.gib:
        torch.cuda.set_per_process_memory_fraction(arguments.gib * 2**30 / torch.cuda.mem_get_info()[1])
    with tempfile.TemporaryDirectory() as scratch:
        write_random_weights(read_config(arguments.config, overrides).model, model := f"{scratch}/model")
        torch.cuda.empty_cache()
        if misstep(
            ["train", str(arguments.config), *overrides, f"model={model}", f"output_dir={scratch}/run"]
        ):
            sys.exit(1)
    found = {
        "card": torch.cuda.get_device_name(),
        "allocated_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
        "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
        "times_out_of_memory": torch.cuda.memory_stats()["num_ooms"],
    }
    print(json.dumps(found))


def write_random_weights(name: str, folder: str) -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        shape = transformers.AutoConfig.from_pretrained(name)
        transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


if __name__ == "__main__":
    main()
