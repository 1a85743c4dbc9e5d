"""What `accelerate launch` was asked for, which it does not tell the processes that it starts."""

import os
import socket
from pathlib import Path

import psutil

from misstep.core.errors import UserError


def check_size(started: int) -> None:
    """Refuse to run with fewer processes than `accelerate launch` was asked for.

    With `--cpu`, or over machines that do not divide the number, it starts fewer without a word.
    """
    if started < (asked := _asked_for()):
        raise UserError(
            f"`accelerate launch` was asked for {asked} processes, but started {started}. Launch with "
            "`--multi_gpu` and without `--cpu`, on a CPU too, as configs/accelerate/cpu-2.yaml does, and "
            "with a number that the machines divide."
        )


def prefer_loopback() -> None:
    """Point gloo at the loopback interface when all ranks are on one machine.

    They need no network, and gloo fails where the machine's own name does not resolve.
    """
    together = os.environ.get("WORLD_SIZE", "") == os.environ.get("LOCAL_WORLD_SIZE")
    if together or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):
        for name in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _asked_for() -> int:
    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return 0
    names = [Path(word).name for word in words[:4]]
    for index, name in enumerate(names):
        is_subcommand = name == "launch" and names[index - 1] == "accelerate"
        if is_subcommand or name in ("accelerate-launch", "accelerate.commands.launch"):
            return _read(words[index + 1 :])
    return 0


def _read(words: list[str]) -> int:
    from accelerate.commands.config import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    arguments = launch_command_parser().parse_args(words)
    if arguments.num_processes is not None:
        return arguments.num_processes
    has_file = arguments.config_file or (Path(default_config_file).is_file() and not arguments.cpu)
    return getattr(load_config_from_file(arguments.config_file), "num_processes", 0) if has_file else 0
