"""Keeping served episodes, in the form that `misstep import` writes."""

import logging
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from misstep.core.errors import UserError, describe
from misstep.core.files import append_line, make_private
from misstep.data.logs.episodes import assign_outcomes
from misstep.data.redaction import Redactor
from misstep.types.episode import HANDED_BACK, SERVED, Episode, Origin, Stop
from misstep.types.tools import Tool

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, FileLock(path.with_name(f".{path.name}.lock"))
        try:
            make_private(path)
        except OSError as error:
            raise UserError(f"`serve.record`: {path}: {error.strerror}. Give a file to write to.") from None

    def add(self, episode: Episode, tools: Iterable[Tool]) -> None:
        """Append a redacted copy of the episode, whose `success` is the agent's own claim."""
        try:
            self._add(episode, tools)
        except Exception as error:  # The user's work is done, and must still be reported to them.
            log.warning("%s: an episode was not recorded (%s).", self._path, describe(error))

    def _add(self, episode: Episode, tools: Iterable[Tool]) -> None:
        copy = episode.model_copy(deep=True)
        copy.task.messages = []  # The episode holds them too.
        copy.success = None if copy.stop in HANDED_BACK else copy.stop is Stop.FINISHED
        copy.score = None if copy.success is None else float(copy.success)
        assign_outcomes(copy.steps)
        for attempt in copy.attempts:
            attempt.success = copy.success and attempt is copy.attempts[-1]
        data, redactor = copy.model_dump(mode="json"), Redactor(personal=False)
        redactor.learn(data)
        origin = Origin(place=SERVED, tools=[redactor.clean_tool(tool) for tool in tools])
        self.append(Episode.model_validate(redactor.clean(data) | {"origin": origin}))

    def append(self, redacted: Episode) -> None:
        with self._lock:
            append_line(self._path, redacted.model_dump_json())
