"""Reading and killing the tiny runs that the tests train."""

import torch
from safetensors.torch import load_file

from misstep.run_folder import RunFolder

ROLES = ("planner", "critic")
KILL = """
import os, signal

def reward(episode, attempt):
    if episode.id.startswith(os.environ.get("KILL_AT", "never")):
        os.kill(os.getpid(), signal.SIGKILL)
    return 0
"""


def weights(folder):
    files = [load_file(folder / role / "adapter_model.safetensors") for role in ROLES]
    return [torch.cat([tensor.flatten() for tensor in file.values()]) for file in files]


def untimed(run):
    timed = ("seconds", "second")
    return [
        {k: v for k, v in line.items() if not k.endswith(timed) and "kill" not in k}
        for line in RunFolder(run).metrics()
    ]
