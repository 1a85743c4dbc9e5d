"""The Berkeley Function Calling Leaderboard's data (Apache-2.0), read from its own wheel.

The package pins dozens of heavy dependencies, so the wheel is downloaded alone and never installed.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

REQUIREMENT = "bfcl-eval==2026.3.23"
WHEEL = "bfcl_eval-2026.3.23-py3-none-any.whl"
SHA256 = "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a"
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def wheel() -> Path:
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "misstep" / WHEEL
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            command = [
                sys.executable,
                "-m",
                "pip",
                "download",
                "--no-deps",
                "--only-binary=:all:",
                REQUIREMENT,
            ]
            if subprocess.run([*command, "--dest", folder], capture_output=True).returncode:
                raise RuntimeError(f"pip could not download {REQUIREMENT}. Put {WHEEL} in {path.parent}.")
            (Path(folder) / WHEEL).replace(path)
    if hashlib.sha256(path.read_bytes()).hexdigest() != SHA256:
        raise RuntimeError(f"{path} does not have the expected hash. Delete it to download it again.")
    return path


def entries(category: str) -> list[dict[str, Any]]:
    """A category's entries, each with its `ground_truth`, which is empty where no call is right."""
    questions = lines(f"BFCL_v4_{category}.json")
    if category == "irrelevance":
        return [question | {"ground_truth": []} for question in questions]
    answers = lines(f"possible_answer/BFCL_v4_{category}.json")
    return [q | {"ground_truth": a["ground_truth"]} for q, a in zip(questions, answers, strict=True)]


def lines(name: str) -> list[dict[str, Any]]:
    with zipfile.ZipFile(wheel()) as archive:
        text = archive.read(f"bfcl_eval/data/{name}")
    return [json.loads(line) for line in text.splitlines() if line.strip()]


def json_schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {
        key: JSON_TYPES.get(value, value) if key == "type" and isinstance(value, str) else json_schema(value)
        for key, value in schema.items()
    }


def fraction(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48
