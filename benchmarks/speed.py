"""misstep against stock TRL and llama.cpp, a step each in turn. The last line printed is JSON."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import llama_cpp
import ours
import stock
import torch
import yaml
from turns import Side, apart, now
from workloads import CONFIGS, DEFAULTS, Workload

from misstep.backends.hardware import Hardware, choose_hardware
from misstep.backends.packed import PackedLinear, can_pack
from misstep.config.schema import Runtime
from misstep.core.errors import UserError

PARTS = ("step", "sample", "train")
OTHERS = ("every_token", "default", "stock", "llama_cpp")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=CONFIGS, default=["shop", "bfcl"])
    parser.add_argument("--steps", type=int, help="default: 3, and 1 for workbench")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="default: fp32 on a CPU, bf16 on a GPU"
    )
    parser.add_argument("--model", help="in place of SmolLM2-135M-Instruct; leaves llama.cpp out")
    parser.add_argument(
        "--stock", type=yaml.safe_load, default={}, metavar="YAML", help="GRPOConfig settings"
    )
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="a config override")
    parser.add_argument("--beside", nargs="*", choices=OTHERS, default=OTHERS, help="the other sides to time")
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 1:
        parser.error("--steps must be 1 or more")
    device = choose_hardware(Runtime(device=arguments.device)).device
    dtype = arguments.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    hardware = Hardware(device, getattr(torch, dtype))
    overrides = [f"runtime.device={device.type}", f"runtime.dtype={dtype}"]
    overrides += ["runtime.tree_tokens=8192"] * (device.type == "cuda")
    overrides += [f"model={arguments.model}"] * bool(arguments.model)
    program = shutil.which("llama-server") if device.type == "cpu" and not arguments.model else None
    results = {}
    for name in arguments.workloads:
        workload = Workload(name, (*overrides, *arguments.set))
        results[name] = compare(
            workload,
            hardware,
            arguments.steps or (1 if workload.is_real_size else 3),
            arguments.stock,
            program,
            arguments.beside,
        )
        show(name, results[name])
    headline = results.get("shop") or next(iter(results.values()))
    speedups = {key: headline.get(key) for key in (*(f"{part}_speedup" for part in PARTS), "share_of_peak")}
    print(json.dumps({**speedups, "hardware": str(hardware), "threads": torch.get_num_threads(), **results}))


def compare(
    workload: Workload,
    hardware: Hardware,
    steps: int,
    settings: dict[str, Any],
    program: str | None,
    beside: Sequence[str],
) -> dict[str, Any]:
    if not workload.adapter.exists():
        apart(workload.warm_start)
    with tempfile.TemporaryDirectory() as scratch:
        saved, peaks = Path(scratch) / "batch.pt", []
        starts: dict[str, tuple[Any, ...]] = {
            "misstep": (ours.run, workload),
            "every_token": (ours.run, workload, True),
            "stock": (stock.run, workload, steps, settings, saved),
        }
        if workload.is_real_size:
            starts["default"] = ours.run, replace(workload, algorithm=DEFAULTS)
        elif program:
            starts["llama_cpp"] = llama_cpp.run, workload, program
        starts = {name: start for name, start in starts.items() if name in ("misstep", *beside)}
        sides: dict[str, Side] = {}
        # At real size stock TRL needs most of the machine's memory, so no other side may be held beside it.
        for names in [[name] for name in starts] if workload.is_real_size else [list(starts)]:
            with ExitStack() as held:
                sides |= {name: held.enter_context(closing(Side(*starts[name]))) for name in names}
                for step in range(steps):
                    peaks.append(matmul_peak(hardware))
                    times = ", ".join(f"{name} {sides[name].step()['step']:.1f} s" for name in names)
                    print(f"{workload.name} {step + 1}/{steps}: {times}", file=sys.stderr)
        is_exact = "stock" in sides and hardware.dtype == torch.float32
        error = apart(ours.gradient_error, workload, saved) if is_exact else None
    found: dict[str, Any] = {
        name: summarise(side.steps) for name, side in sides.items() if name != "llama_cpp"
    }

    def ratio(side: str, part: str) -> float:
        return round(found["stock"][part]["median"] / found[side][part]["median"], 2)

    own = sides["misstep"].steps
    if "stock" in sides:
        found |= {f"{part}_speedup": ratio("misstep", part) for part in PARTS}
        found |= {"every_token_step_speedup": ratio("every_token", "step")} if "every_token" in sides else {}
    found |= {
        "gradient_error": error,
        "flat_groups": round(fmean(step["flat"] for step in own), 2),
        "peak_gflops": round(max(peaks) / 1e9),
        "share_of_peak": round(sum(s["flops"] for s in own) / sum(s["step"] for s in own) / max(peaks), 2),
    }
    if side := sides.get("llama_cpp"):
        found["llama_cpp"] = side.set_up | {"sample": spread([step["sample"] for step in side.steps])}
        found["llama_cpp_speedup"] = round(
            found["llama_cpp"]["sample"]["median"] / found["misstep"]["sample"]["median"], 2
        )
    return found


def summarise(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """Sampling includes grading. Training is all the rest of a step."""
    steps = [step | {"train": step["step"] - step["sample"]} for step in steps]
    return {part: spread([step[part] for step in steps]) for part in PARTS} | {
        "peak_gib": round(steps[-1]["peak_gib"], 2),
        **{key: round(fmean(step[key] for step in steps), 3) for key in ("reward", "replies", "tokens")},
    }


def spread(seconds: list[float]) -> dict[str, float]:
    return {own.__name__: round(own(seconds), 4) for own in (median, min, max)}


def matmul_peak(hardware: Hardware) -> float:
    """Operations a second, in the best of a second's square multiplications.

    Packed weights are tried too, since torch's own fp32 multiplication is slow on CPUs that are not Intel's.
    """
    size = 1536 if hardware.device.type == "cpu" else 8192
    matrix = torch.randn(size, size, dtype=hardware.dtype, device=hardware.device)
    ways = [matrix.mm, PackedLinear(lambda: matrix, None)] if can_pack(matrix) else [matrix.mm]
    end, times = time.perf_counter() + 1, []
    while now() < end:
        for multiply in ways:
            start = now()
            multiply(matrix)
            times.append(now() - start)
    return 2 * size**3 / min(times)


def show(name: str, found: dict[str, Any]) -> None:
    def cell(seconds: dict[str, float] | None) -> str:
        return "{median:.1f} ({min:.1f}-{max:.1f})".format(**seconds) if seconds else ""

    print(f"{name + ', seconds':<16}", *(f"{part:<22}" for part in PARTS), "peak GiB")
    for side in ("misstep", *OTHERS):
        if own := found.get(side):
            print(f"{side:<16}", *(f"{cell(own.get(part)):<22}" for part in PARTS), own.get("peak_gib", ""))
    print(f"{'speed-up':<16}", *(f"{found.get(f'{part}_speedup', '-'):<22}" for part in PARTS))
    if (error := found["gradient_error"]) is not None:
        print(f"On stock TRL's first batch the gradients differ by {error:.1e}.")
    print(flush=True)


if __name__ == "__main__":
    try:
        main()
    except UserError as problem:
        sys.exit(str(problem))
