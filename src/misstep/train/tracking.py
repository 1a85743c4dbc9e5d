"""Metrics, to metrics.jsonl and to wandb."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.core.files import write_text
from misstep.data.redaction import Redactor
from misstep.render.log import log_line
from misstep.run_folder import RunFolder
from misstep.train.progress import Progress
from misstep.train.ranks import Ranks
from misstep.types.episode import Episode

TABLE_ROWS = 8
CHOICES = {"format", "revision", "credit", "dtype", "device", "tool_detail", "controls"}


class Tracker:
    """A tracker writes metrics only on the main rank, but every rank counts lines."""

    def __init__(
        self, run: RunFolder, run_id: str, config: Config, ranks: Ranks, progress: Progress, keep: int
    ) -> None:
        """Keep the `keep` lines of metrics that the checkpoint had seen. Later ones are made again."""
        self.lines = keep
        self._run, self._ranks, self._progress = run, ranks, progress
        self._wandb: Any = None
        self._stages: set[str] = set()
        self._sends_text = config.wandb.episodes
        self._sent = 0
        if ranks.is_main:
            earlier = run.metrics()[:keep]
            write_text(run.metrics_file, "".join(json.dumps(line) + "\n" for line in earlier))
            if config.wandb.mode != "disabled":
                self._start_wandb(run_id, config, earlier)

    def log(self, stage: str, step: int, metrics: dict[str, Any], samples: Sequence[Episode] = ()) -> None:
        self.lines += 1
        if not self._ranks.is_main:
            return
        line = {"stage": stage, "step": step, "world_size": self._ranks.size, **metrics}
        with self._run.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._send(self.lines, line, samples)

    def _send(self, number: int, line: dict[str, Any], samples: Sequence[Episode] = ()) -> None:
        # wandb cannot take a line back, and a resumed run makes the same ones.
        if not self._wandb or number <= self._sent:
            return
        stage = line["stage"]
        values = {
            f"{stage}/{name}": value for name, value in line.items() if name not in ("stage", "world_size")
        }
        if samples and self._sends_text:
            values[f"{stage}/episodes"] = _table(samples)
        if stage not in self._stages:
            self._stages.add(stage)
            self._wandb.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        self._wandb.log(values, step=number)

    def alert(self, title: str, text: str) -> None:
        self._progress.say(f"Alert: {title}. {text}")
        if self._wandb:
            self._wandb.alert(title=title, text=text)

    def summarise(self, results: dict[str, Any]) -> None:
        if self._wandb:
            hidden = () if self._sends_text else ("by_tag",)
            arms = {
                name: {k: v for k, v in arm.items() if k not in hidden}
                for name, arm in results["arms"].items()
            }
            self._wandb.summary.update({"eval": arms})

    def close(self, failed: bool) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=int(failed))

    def _start_wandb(self, run_id: str, config: Config, earlier: Sequence[dict[str, Any]]) -> None:
        """Start wandb, and give it the earlier lines that it lacks. A kill loses what it had not written."""
        mode: Any = (
            config.wandb.mode if config.wandb.mode != "auto" else os.environ.get("WANDB_MODE", "offline")
        )
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_DISABLE_WEAVE", "1")  # Or it advertises whenever `openai` is loaded.
        superseded = list(self._run.path.glob(f"wandb/offline-run-*-{run_id}"))
        try:
            self._wandb = wandb.init(
                project=config.wandb.project,
                id=run_id,
                name=self._run.path.name,
                dir=self._run.path,
                config=_settings(config),
                mode=mode,
                resume="allow" if mode == "online" else None,
                # Its metadata has the command line, and so any secret in an override.
                settings=wandb.Settings(silent=True, console="off", x_disable_meta=True, disable_git=True),
            )
        except wandb.Error as error:
            fix = (
                "Run `wandb login`, or set wandb.mode=offline"
                if mode == "online"
                else "Set wandb.mode=disabled"
            )
            raise UserError(f"wandb could not start ({error}). {fix}.") from None
        if mode == "disabled":
            return
        self._sent = self._wandb.step - 1 if mode == "online" else 0
        for number, line in enumerate(earlier, 1):
            self._send(number, line)
        for folder in superseded:
            if not Path(self._wandb.dir).resolve().is_relative_to(folder.resolve()):
                shutil.rmtree(folder)
        self._progress.say(f"wandb: {self._wandb.url if mode == 'online' else 'offline, in the run folder'}")


def _settings(config: Config) -> dict[str, Any]:
    """Return the settings that are numbers or fixed choices. The others hold prompts, paths and addresses."""

    def kept(section: dict[str, Any]) -> dict[str, Any]:
        return {
            key: kept(value) if isinstance(value, dict) else value
            for key, value in section.items()
            if key in CHOICES or (isinstance(value, dict | int | float | None) and key != "extra_body")
        }

    names = {"model": Path(config.model).name, "strategy": config.strategy.rpartition(":")[2]}
    return kept(config.model_dump(mode="json")) | names


def _table(episodes: Sequence[Episode]) -> Any:
    rows = []
    for episode in episodes[:: max(1, len(episodes) // TABLE_ROWS)][:TABLE_ROWS]:
        data = episode.model_dump(mode="json", include={"task": {"goal"}, "steps": True, "reflections": True})
        (redactor := Redactor(personal=False)).learn(data)
        shown = Episode.model_validate(redactor.clean(data))
        steps = "\n".join(f"{log_line(step, 200)}  [{step.outcome}]" for step in shown.steps)
        rows.append([shown.task.goal, steps, "\n\n".join(map(str, shown.reflections)), bool(episode.success)])
    return wandb.Table(columns=["goal", "steps", "reflections", "success"], data=rows)
