"""Where things are in a run's folder."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from misstep.config.reader import read_config
from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.core.files import read_text, read_versioned
from misstep.types.settings import Format

VERSION = 2
"""This versions the layout, config.yaml and metrics.jsonl (in run.json), and eval.json."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        run = cls(path)
        if not run.marker.is_file():
            raise UserError(
                f"{path}: not a run. Give a folder that `misstep train` wrote, under checkpoints/."
            )
        read_versioned(run.marker, VERSION)
        return run

    @property
    def marker(self) -> Path:
        return self.path / "run.json"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def split_file(self) -> Path:
        return self.path / "split.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def teacher_file(self) -> Path:
        return self.path / "teacher.jsonl"

    @property
    def eval_file(self) -> Path:
        return self.path / "eval.json"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def bundle(self) -> Path:
        return self.path / "bundle"

    def episodes_file(self, name: str) -> Path:
        return self.path / "episodes" / f"{name}.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def control(self, name: str, step: int) -> "RunFolder":
        """Return the folder where a control is trained, to match this run as far as `step`."""
        return RunFolder(self.path / "controls" / f"{name}-{step}")

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"checkpoint-(\d+)", folder.name) for folder in self.path.glob("checkpoint-*"))
        return sorted(int(name[1]) for name in names if name)

    def config(self, overrides: Sequence[str] = ()) -> Config:
        config = read_config(self.config_file, overrides)
        if config.format is Format.AUTO:  # Later versions store the format that `auto` chose.
            config.format = Format.PLAN_V1
        return config

    def metrics(self) -> list[dict[str, Any]]:
        """Read the metrics, without a last line that a kill cut short."""
        lines = read_text(self.metrics_file).split("\n")[:-1] if self.metrics_file.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError:
            raise UserError(
                f"{self.metrics_file}: a line is not JSON. Restore the file from a copy."
            ) from None

    def results(self) -> dict[str, Any] | None:
        return read_versioned(self.eval_file, VERSION) if self.eval_file.exists() else None
