import os
import socket
import subprocess
import sys

import pytest

from misstep.run_folder import RunFolder
from misstep.train import launch
from runs import KILL, untimed, weights
from scenes import ROOT, cpu_only

pytestmark = pytest.mark.slow

FILES = ROOT / "configs/accelerate"


def start(options, *arguments, **environment):
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        *options,
        ROOT / "train/train.py",
        *arguments,
    ]
    inherited = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    return subprocess.Popen(
        command, env=inherited | environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def ended(process):
    try:
        _, said = process.communicate(timeout=600)
    finally:
        process.terminate()
    return process.returncode, said


def assert_trained_as_one_rank_does(run, alone):
    for two, one in zip(untimed(run), untimed(alone), strict=True):
        assert two["world_size"] == 2
        for key in (key for key in one if key.endswith(("grad_norm", "loss"))):
            assert two[key] == pytest.approx(one[key], rel=1e-2, abs=1e-5)
    starts = weights(alone / "checkpoint-0")
    for two, one, first in zip(weights(run / "bundle"), weights(alone / "bundle"), starts, strict=True):
        assert (two - one).norm() < 0.02 * (one - first).norm()


@cpu_only
def test_two_ranks_with_uneven_rows_are_killed_resume_and_train_as_one_does(finished_run, project):
    run, options = project.parent / "run", [f"--config_file={FILES}/cpu-2.yaml", "--main_process_port=0"]
    (project.parent / "kill.py").write_text(KILL)
    arguments = [
        project,
        f"output_dir={run}",
        "runtime.tree_tokens=260",
        "rewards.kill.function=kill.py:reward",
    ]
    code, said = ended(start(options, *arguments, KILL_AT="0/4/"))
    assert code and RunFolder(run).saved_steps() == [0, 2], said
    code, said = ended(start(options, *arguments, "--resume"))
    assert code == 0, said
    assert_trained_as_one_rank_does(run, finished_run)


@cpu_only
def test_two_machines_on_loopback_train_as_one_does(finished_run, project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [f"--config_file={FILES}/multi-node.yaml", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    run = project.parent / "run"
    nodes = [
        start(
            [*options, f"--main_process_port={port}", f"--machine_rank={rank}"], project, f"output_dir={run}"
        )
        for rank in range(2)
    ]
    for code, said in [*map(ended, nodes)]:
        assert code == 0, said
    assert_trained_as_one_rank_does(run, finished_run)


def test_a_launch_that_got_fewer_processes_than_it_asked_for_is_an_error(project):
    code, said = ended(start(["--cpu", "--num_processes=2"], project, f"output_dir={project.parent}/run"))
    assert code and "was asked for 2 processes, but started 1" in said
    assert not (project.parent / "run").exists()


@pytest.mark.parametrize(
    ("words", "asked"),
    [
        (["python", "/bin/accelerate", "launch", "--config_file", f"{FILES}/multi-gpu.yaml", "t.py"], 8),
        (
            [
                "python",
                "accelerate-launch",
                f"--config_file={FILES}/multi-node.yaml",
                "--num_processes=3",
                "t.py",
            ],
            3,
        ),
        (["python", "accelerate", "launch", "--cpu", "t.py", "--num_processes", "4"], 0),
        (["bash", "launch", "--num_processes", "4"], 0),
    ],
)
def test_what_was_asked_for_is_read_as_accelerate_reads_it(monkeypatch, words, asked):
    monkeypatch.setattr(launch.psutil.Process, "cmdline", lambda _: words)
    assert launch._asked_for() == asked
