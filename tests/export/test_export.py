import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import misstep
from endpoint import endpoint
from misstep.bundle import read_manifest
from misstep.cli.main import main
from misstep.data.episode_files import read_episodes
from misstep.eval import regression
from misstep.export import gguf

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "file", "command"),
    [
        ("peft", "critic/adapter_config.json", "--enable-lora --max-loras 2 --max-lora-rank 8"),
        ("merged", "merged/critic/model.safetensors", "merged/critic --served-model-name critic"),
        ("gguf", "critic.gguf", "llama-server -m BASE.gguf --lora"),
    ],
)
def test_each_format_matches_the_trained_model_and_has_a_card(
    cli, finished_run, tmp_path, kind, file, command
):
    found = cli("export", finished_run, tmp_path / "out", "--format", kind)
    assert all(own["gap"] < 1e-3 < own["effect"] for own in found["checks"].values())
    assert (tmp_path / "out" / file).exists() and command in "\n".join(found["commands"].values())
    flags = "--host 127.0.0.1 --max-model-len 2048 --generation-config vllm"
    assert all(flags in line for line in found["commands"].values()) == (kind != "gguf")
    card = (tmp_path / "out/README.md").read_text()
    assert "| `trained` |" in card and "`lend_book`" in card and str(tmp_path.parent) not in card


def test_a_server_that_does_not_apply_the_right_adapter_is_refused(cli, finished_run, tmp_path, caplog):
    cli("export", finished_run, out := tmp_path / "out")
    probe = read_manifest(out).probes["planner"]

    def load(reply):
        with endpoint(lambda body: reply) as server:
            misstep.load(out, "strategy=plan_solve", *server.role("planner", trained=True, retries=0))
        return server.requests

    [asked] = load(probe.replies["planner"][:-2])
    assert asked["messages"] == probe.prompt
    for speaker in ("base model", "critic"):
        with pytest.raises(misstep.UserError, match=f"`roles.planner`: the server answers as the {speaker}"):
            load(probe.replies[speaker])
    load((503, {}))
    assert "could not be checked" in caplog.text


def test_an_export_that_does_not_match_is_not_written(cli, finished_run, tmp_path, monkeypatch):
    finish = gguf._finish
    monkeypatch.setattr(
        gguf, "_finish", lambda w, tensors, kind: finish(w, ((n, t * 0) for n, t in tensors), kind)
    )
    assert (
        "differs from the trained one"
        in cli("export", finished_run, tmp_path / "o", "--format", "gguf")["error"]
    )
    assert not list(tmp_path.iterdir())


def test_a_push_that_fails_leaves_the_export_and_says_how_to_go_on(cli, finished_run, tmp_path, monkeypatch):
    def refuse(self, repository, private, exist_ok):
        raise OSError(f"no token for {repository}, private={private}")

    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", refuse)
    error = cli("export", finished_run, tmp_path / "out", "--push", "me/pair")["error"]
    assert "private=True" in error and "hf upload me/pair" in error
    assert (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize("best", [1.0, 0.9])
def test_eval_exits_with_3_when_a_bundle_does_worse(best, finished_run, project, tmp_path, capsys):
    worse = shutil.copytree(finished_run / "bundle", tmp_path / "worse")
    file = worse / "planner/adapter_model.safetensors"
    torch.manual_seed(0)
    save_file({name: torch.randn_like(weight) for name, weight in load_file(file).items()}, file)
    # A tiny model solves nothing, so it is graded on whether it says what the run's planner said.
    said = {e.task.goal: e.turns[0].text for e in read_episodes(finished_run / "episodes/eval-trained.jsonl")}
    play = regression._play

    def graded(*given):
        scored = [(e, best * (e.turns[0].text == said[e.task.goal])) for e in play(*given)]
        return [e.model_copy(update={"success": score == 1, "score": score}) for e, score in scored]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regression, "_play", graded)
        assert main(["eval", str(worse), "--against", str(finished_run), "--config", str(project)]) == 3
        assert main(["eval", str(finished_run), "--against", str(worse)]) == 0
    assert "A regression of more than 2 points" in capsys.readouterr().out


def test_an_export_of_an_export_has_its_own_commands_and_the_same_results(cli, finished_run, tmp_path):
    cli("export", finished_run, tmp_path / "first")
    cli("export", tmp_path / "first", tmp_path / "second", "--format", "merged")
    card = (tmp_path / "second/README.md").read_text()
    assert "| `trained` |" in card and "--dtype float32" in card and "--enable-lora" not in card


def test_a_base_model_that_has_changed_is_refused(cli, finished_run, tiny, tmp_path):
    file = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    save_file({name: weight * 1.1 for name, weight in load_file(file).items()}, file, {"format": "pt"})
    other, run = f"model={file.parent}", shutil.copytree(finished_run, tmp_path / "run")
    with pytest.raises(misstep.UserError, match="does not have the weights"):
        misstep.load(run, other)
    for command in (["eval", run], ["export", run, tmp_path / "out"]):
        assert "does not have the weights" in cli(*command, other)["error"]
