import json

import pytest
import torch
from safetensors.torch import load_file

import misstep
import scenes
from misstep.bundle import read_manifest
from misstep.run_folder import RunFolder
from misstep.train import pipeline
from served import library

pytestmark = pytest.mark.slow
QUICK = ["train.max_steps=1", "agent.tool_detail=signatures", "warm_start.critic_examples=4"]


def test_a_native_run_trains_on_what_it_sampled_and_its_bundle_keeps_the_system_prompt(
    cli, tmp_path, tiny_with_tools
):
    config, run = scenes.write_project(tmp_path, tiny_with_tools), tmp_path / "run"
    controls = "eval.controls=[first_attempt,blind_retry,shuffled_advice]"
    results = cli("train", config, *QUICK, controls, "system=Be brief.", f"output_dir={run}")
    assert {"base", "trained", "shuffled_advice"} <= results["arms"].keys()
    [step] = [line for line in RunFolder(run).metrics() if line["stage"] == "rl"]
    assert step["planner/logprob_gap_max"] < 1e-3
    episode = misstep.load(run).solve("Lend Dune to Ben.", library())
    assert (episode.format, episode.system) == ("native", "Be brief.")
    assert "--tool-call-parser NAME" in cli("export", run, tmp_path / "export")["commands"]["vllm"]


@pytest.mark.parametrize("has_tools", [True, False])
def test_the_bundle_holds_the_base_model_if_that_did_best_on_dev_tasks(
    cli, tmp_path, tiny, tiny_with_tools, monkeypatch, has_tools
):
    monkeypatch.setattr(pipeline, "measure_base", lambda _, state: setattr(state, "base_dev_success", 0.5))
    config, run = scenes.write_project(tmp_path, tiny_with_tools if has_tools else tiny), tmp_path / "run"
    results = cli(
        "train", config, *QUICK, "format=plan", "eval.controls=[first_attempt]", f"output_dir={run}"
    )
    assert results["untrained"]
    assert results["arms"]["trained"] == results["arms"]["base"]
    assert read_manifest(run / "bundle").format == ("native" if has_tools else "plan")
    weights = load_file(run / "bundle/planner/adapter_model.safetensors")
    assert not any(torch.any(weight) for name, weight in weights.items() if "lora_B" in name)
    tested = json.loads((run / "episodes/eval-base.jsonl").read_text().splitlines()[0])
    served = misstep.load(run, "runtime.dtype=float32").solve(tested["task"]["goal"], library())
    assert served.turns[0].ids == tested["turns"][0]["ids"]


def test_granite_4_goes_through_rl(cli, tmp_path):
    """Its dense models have a mixture of experts' config, and no router."""
    dense = {"num_local_experts": 0, "layer_types": ["attention"] * 2, "shared_intermediate_size": 64}
    dense |= {"mamba_n_heads": 4, "position_embedding_type": "rope"}
    model = scenes.write_tiny_model(tmp_path / "model", "GraniteMoeHybrid", scenes.TOOL_TEMPLATE, **dense)
    config, run = scenes.write_project(tmp_path, model), tmp_path / "run"
    cli("train", config, *QUICK, "strategy=react", "warm_start.rehearsal_examples=0", f"output_dir={run}")
    assert [line["planner/grad_norm"] > 0 for line in RunFolder(run).metrics() if line["stage"] == "rl"] == [
        True
    ]
