"""The one test that downloads and trains SmolLM2-135M-Instruct."""

import re

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from misstep.backends.model import Model
from misstep.config.schema import Runtime
from misstep.run_folder import RunFolder
from scenes import write_project

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_real_model_learns_and_plain_peft_loads_both_adapters(cli, tmp_path):
    config = write_project(tmp_path, MODEL)
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text("".join(tasks.read_text().splitlines(keepends=True)[:5]))
    small = ["warm_start.epochs=4", "warm_start.critic_examples=4", "warm_start.batch_size=4", "lora.r=16"]
    small += [
        "warm_start.repair_examples=0",
        "warm_start.checklist_examples=4",
        "train.max_steps=1",
        "train.tasks_per_step=1",
        "train.temperature=1.5",
        "train.num_generations=6",
        "train.critic_groups=1",
    ]
    run = RunFolder(tmp_path / "run")
    cli("train", config, f"output_dir={run.path}", "agent.max_attempts=1", *small)

    losses = [line["loss"] for line in run.metrics() if line["stage"] == "warm_start_planner"]
    assert losses[-1] < 0.7 * losses[0]
    assert run.metrics()[-1]["planner/logprob_gap_max"] < 1e-2

    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), run.bundle / "planner"
    )
    model.load_adapter(run.bundle / "critic", "critic")
    ids = AutoTokenizer.from_pretrained(MODEL)("Lend Dune to Ana.", return_tensors="pt")
    with torch.no_grad():
        with model.disable_adapter():
            base = model(**ids).logits
        for adapter in ("default", "critic"):
            model.set_adapter(adapter)
            assert (model(**ids).logits - base).abs().max() > 0.01


def test_a_model_from_the_hub_is_known_by_its_commit():
    model = Model("HuggingFaceTB/SmolLM2-135M-Instruct", None, Runtime(device="cpu"))
    assert re.fullmatch("[0-9a-f]{40}", model.revision)
