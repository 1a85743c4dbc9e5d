import gc
import threading

import pytest
import torch

from misstep.backends.completions import Completion
from misstep.backends.sampler import Sampler
from misstep.backends.vllm import VllmEngine
from misstep.backends.vllm_client import Client
from misstep.config.schema import Vllm
from misstep.core.errors import UserError
from misstep.run_folder import RunFolder
from scenes import load_tiny
from vllm_server import Server

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tiny):
    server = Server(tiny)
    yield server
    gc.collect()  # Engines unload their adapters while the server is still theirs.
    server.stop()


@pytest.fixture
def engine(server, tiny, tmp_path):
    settings = Vllm(url=server.url, adapter_dir=str(tmp_path / "adapters"), restart_seconds=30)
    return VllmEngine(Client(settings), load_tiny(tiny))


def written(engine, adapter, temperature=0.0, **settings):
    completions = [Completion([5, 6, 7 + n], 10, temperature, str(n), **settings) for n in range(4)]
    engine.sample(adapter, completions)
    return completions


def test_each_adapter_and_the_base_model_write_what_they_do_in_this_process(engine):
    engine.publish(["planner", "critic", None])
    texts = set()
    for adapter in ("planner", "critic", None):
        for theirs, ours in zip(
            written(engine, adapter), written(Sampler(engine.model), adapter), strict=True
        ):
            assert (theirs.ids, theirs.cut, theirs.ended) == (ours.ids, ours.cut, ours.ended)
            assert theirs.logprobs == pytest.approx(ours.logprobs, abs=1e-4)
        texts.add(tuple(ours.ids))
    assert len(texts) == 3
    assert engine.model.context == 1500


def test_a_reply_is_cut_where_the_rest_would_go_unread_and_a_pattern_is_passed_on(
    engine, server, monkeypatch
):
    monkeypatch.setattr(engine.model.chat, "decode", lambda ids: "line\n" * len(ids))
    completions = written(engine, None, enough=lambda text: text.count("line") == 3, pattern="a+")
    assert [(len(completion.ids), completion.cut) for completion in completions] == [(3, False)] * 4
    assert server.requests[-1]["structured_outputs"] == {"regex": "a+"}


def test_changed_weights_get_a_new_name_and_the_old_one_is_unloaded(engine, server, tmp_path):
    engine.publish(["planner", "critic"])
    before, first = written(engine, "planner")[0].logprobs, set(server.adapters)
    with torch.no_grad():
        engine.model.parameters("planner")[1].add_(0.1)
    engine.publish(["planner", "critic"])
    assert len(server.loads) == 3
    assert len(server.adapters) == 2 == 1 + len(first & set(server.adapters))
    assert {folder.name for folder in tmp_path.glob("adapters/*/*")} == set(server.adapters)
    assert written(engine, "planner")[0].logprobs != before


def test_a_restart_in_the_middle_of_a_batch_costs_a_retry(engine, server, caplog):
    engine.publish(["planner"])
    expected, asked = [completion.ids for completion in written(engine, "planner", 1.0)], len(server.requests)

    def restart_once():
        if len(server.requests) == asked + 2:
            server.before_completion = lambda: None
            server.stop()
            threading.Timer(0.5, server.start).start()

    server.before_completion = restart_once
    assert [completion.ids for completion in written(engine, "planner", 1.0)] == expected
    assert server.loads == [server.loads[0]] * 2
    assert "Waiting for vLLM" in caplog.text


def test_a_server_that_stays_down_stops_the_run_with_advice(engine, server):
    engine._client.settings.restart_seconds = 0.3
    server.stop()
    with pytest.raises(UserError, match=r"no answer for 0\.3 seconds.*--resume"):
        written(engine, None)


@pytest.mark.parametrize(
    ("switch", "advice"),
    [
        ("runtime_loading", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ("processed_logprobs", "--logprobs-mode processed_logprobs"),
        ("uses_adapters", "with the bare base model"),
    ],
)
def test_a_server_that_is_set_up_wrongly_is_refused(engine, server, switch, advice):
    setattr(server, switch, False)
    with pytest.raises(UserError, match=advice):
        engine.publish(["planner"])


def test_a_server_that_is_unreachable_or_takes_no_adapters_fails_before_training(cli, project, server):
    train = ["train", project, f"output_dir={project.parent}/run", f"vllm.url={server.url}"]
    server.runtime_loading = False
    assert "--enable-lora" in cli(*train)["error"]
    server.stop()
    assert "`vllm.url`: no model is listed" in cli(*train)["error"]
    assert not (project.parent / "run").exists()


def test_a_run_trains_both_roles_on_the_servers_samples_and_leaves_nothing_loaded(cli, project, server):
    run = project.parent / "run"
    settings = [
        "train.max_steps=2",
        "train.temperature=0.8",
        "eval.max_tasks=2",
        "vllm.adapter_dir=" + str(run) + "s",
    ]
    assert cli("train", project, f"output_dir={run}", f"vllm.url={server.url}", *settings)["arms"]["trained"][
        "n"
    ]
    last = [line for line in RunFolder(run).metrics() if line["stage"] == "rl"][-1]
    for role in ("planner", "critic"):
        assert last[f"{role}/logprob_gap_max"] < 1e-3  # A stale adapter or a default top-k would show here.
        assert last[f"{role}/grad_norm"] > 0
    assert server.most_loaded <= 4 < len(server.loads)
    gc.collect()
    assert not server.adapters
    assert not list((project.parent / "runs").iterdir())
    server.stop()
    assert cli("eval", run, "vllm=null")["arms"]["trained"]["n"] == 2
