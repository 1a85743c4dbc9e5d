"""The parity tests, a short training run and the benchmark, on a GPU."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from workloads import ROOT

TESTS = ["tests/backends/test_devices.py", "tests/backends/test_tree.py", "tests/train/test_gradients.py"]
CHECKED = ["runtime.activation_checkpointing=true", "wandb.mode=disabled"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name, a folder, or `tiny` for random weights")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only rehearses the check"
    )
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} sees no GPU. Install a CUDA build, or rehearse with --device cpu."
        )
    with tempfile.TemporaryDirectory() as scratch:
        model = _tiny(f"{scratch}/model") if arguments.model == "tiny" else arguments.model
        model = str(Path(model).resolve()) if model and Path(model).is_dir() else model
        train = [
            "configs/smoke.yaml",
            f"output_dir={scratch}/run",
            f"runtime.device={arguments.device}",
            *CHECKED,
        ]
        # What torch compiles for a test names the test's module, which no other process can import.
        for_tests = {"TEST_DEVICE": arguments.device, "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/kernels"}
        context = ["--workloads", "shop", "--steps", "3", "--device", arguments.device]
        for title, command in {
            "The parity tests": ["-m", "pytest", "-q", *TESTS],
            "The training run": ["-m", "misstep", "train", *train, *([f"model={model}"] if model else [])],
            "The benchmark": ["benchmarks/speed.py", *context, *(["--model", model] if model else [])],
        }.items():
            print(f"== {title}", flush=True)
            variables = os.environ | (for_tests if "pytest" in command else {})
            if subprocess.run([sys.executable, *command], cwd=ROOT, env=variables).returncode:
                sys.exit(f"{title} failed.")


def _tiny(folder: str) -> str:
    sys.path.append(str(ROOT / "tests"))
    from scenes import write_tiny_model

    return write_tiny_model(folder, "Qwen3", head_dim=32)


if __name__ == "__main__":
    main()
