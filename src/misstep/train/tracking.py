"""Metrics, to metrics.jsonl and to wandb."""

import json
import netrc
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlparse

import wandb

from misstep.config.schema import Config
from misstep.core.files import write_text
from misstep.render.log import log_line
from misstep.run_folder import RunFolder
from misstep.train.progress import Progress
from misstep.train.ranks import Ranks
from misstep.types.episode import Episode

TABLE_ROWS = 8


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
        if ranks.is_main:
            earlier = run.metrics()
            self._sent = len(earlier)
            write_text(run.metrics_file, "".join(json.dumps(line) + "\n" for line in earlier[:keep]))
            self._wandb = self._start_wandb(run_id, config) if config.wandb.mode != "disabled" else None

    def log(self, stage: str, step: int, metrics: dict[str, Any], samples: Sequence[Episode] = ()) -> None:
        self.lines += 1
        if not self._ranks.is_main:
            return
        with self._run.metrics_file.open("a", encoding="utf-8") as file:
            file.write(
                json.dumps({"stage": stage, "step": step, "world_size": self._ranks.size, **metrics}) + "\n"
            )
            file.flush()
            os.fsync(file.fileno())
        # wandb cannot take a line back, and a resumed run makes the same ones.
        if self._wandb and self.lines > self._sent:
            values = {f"{stage}/{name}": value for name, value in {"step": step, **metrics}.items()}
            if samples:
                values[f"{stage}/episodes"] = _table(samples)
            if stage not in self._stages:
                self._stages.add(stage)
                self._wandb.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
            self._wandb.log(values, step=self.lines)

    def alert(self, title: str, text: str) -> None:
        self._progress.say(f"Alert: {title}. {text}")
        if self._wandb:
            self._wandb.alert(title=title, text=text)

    def summarise(self, results: dict[str, Any]) -> None:
        if self._wandb:
            self._wandb.summary.update({"eval": results["arms"]})

    def close(self, failed: bool) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=int(failed))

    def _start_wandb(self, run_id: str, config: Config) -> Any:
        mode = config.wandb.mode if config.wandb.mode != "auto" else os.environ.get("WANDB_MODE", "online")
        if mode == "online" and not _has_key():
            mode = "offline"
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_DISABLE_WEAVE", "1")  # Or it advertises whenever `openai` is loaded.

        def start(mode: Any) -> Any:
            return wandb.init(
                project=config.wandb.project,
                id=run_id,
                name=self._run.path.name,
                dir=self._run.path,
                config=config.model_dump(mode="json"),
                mode=mode,
                resume="allow" if mode == "online" else None,
                settings=wandb.Settings(silent=True, console="off"),
            )

        try:
            started = start(mode)
        except wandb.Error as error:
            mode = "offline" if mode == "online" else "disabled"
            self._progress.say(f"wandb could not start ({error}), so it is {mode}.")
            started = start(mode)
        if mode in ("online", "offline"):
            self._progress.say(f"wandb: {started.url if mode == 'online' else 'offline, in the run folder'}")
        return started


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    return False


def _table(episodes: Sequence[Episode]) -> Any:
    shown = episodes[:: max(1, len(episodes) // TABLE_ROWS)][:TABLE_ROWS]
    return wandb.Table(
        columns=["goal", "steps", "reflections", "success"],
        data=[
            [
                episode.task.goal,
                "\n".join(f"{log_line(step, 200)}  [{step.outcome}]" for step in episode.steps),
                "\n\n".join(map(str, episode.reflections)),
                bool(episode.success),
            ]
            for episode in shown
        ],
    )
