"""Choosing the device and dtype from the hardware."""

import ctypes
import gc
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from misstep.config.schema import Runtime
from misstep.core.errors import UserError, is_out_of_memory

BF16_WIDTH = 1024
"""On a CPU a narrower model runs in fp32. SmolLM2-135M, at 576, ended lower in bf16 on three seeds."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.device.type}, {str(self.dtype).removeprefix('torch.')}"


def choose_hardware(runtime: Runtime, width: int = BF16_WIDTH) -> Hardware:
    """Choose for a model with this hidden size."""
    has_gpu = torch.cuda.is_available()
    if runtime.device == "cuda" and not has_gpu:
        raise UserError("`runtime.device` is cuda, but torch sees no GPU. Set runtime.device=auto.")
    if has_gpu and runtime.device != "cpu":
        processes, cards = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if processes > cards:
            raise UserError(
                f"{processes} processes were launched on a machine with {cards} GPUs. "
                f"Lower `num_processes` to {cards} for each machine."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device = torch.device("cpu")
        # Without these instructions bf16 is emulated, and several times slower than fp32.
        capabilities = torch.cpu.get_capabilities()
        fast_bf16 = width >= BF16_WIDTH and bool(
            capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
        )
    use_bf16 = fast_bf16 if runtime.dtype == "auto" else runtime.dtype == "bfloat16"
    return Hardware(device, torch.bfloat16 if use_bf16 else torch.float32)


def memory_mb() -> int:
    """Return this process's share of the machine's memory, or of its container's if that is less."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text(encoding="ascii")))
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) // 2**20


def free_gpu_mb(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] // 2**20


def release_memory() -> None:
    """Hand freed memory back. glibc keeps it, and sampling and training cannot reuse each other's blocks."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def runs_out(work: Callable[[], object]) -> bool:
    """Run `work`, and return whether it ran out of memory. If it did, its tensors have been freed."""
    try:
        work()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    else:
        return False
    gc.collect()
    return True
