"""Keeping secrets that were written into a config out of the run's folder."""

from collections.abc import Iterator
from typing import Any

from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.data.redaction import Redactor

STAND_IN = "[secret"


def without_secrets(config: Config) -> Config:
    """Return a copy with secrets replaced, in the keys that can hold one. The others name a variable."""
    config = config.model_copy(deep=True)
    config.serve.jobs = _redacted(config.serve.jobs)
    if config.mcp and config.mcp.command:
        config.mcp.command = _redacted(config.mcp.command)
    for endpoint in config.roles.values():
        endpoint.extra_body = _redacted(endpoint.extra_body)
    return config


def check_whole(config: Config, *sections: str) -> None:
    """Refuse to use these sections of a stored config where a secret was taken out."""
    for key, value in _holders(config):
        if key.startswith(sections) and STAND_IN in str(value):
            raise UserError(f"`{key}` held a secret, which a run does not store. Give it again, as {key}=...")


def _holders(config: Config) -> Iterator[tuple[str, object]]:
    yield "serve.jobs", config.serve.jobs
    yield "mcp.command", config.mcp and config.mcp.command
    yield from ((f"roles.{role}.extra_body", endpoint.extra_body) for role, endpoint in config.roles.items())


def _redacted(value: Any) -> Any:
    (redactor := Redactor(personal=False)).learn(value)
    return redactor.clean(value)
