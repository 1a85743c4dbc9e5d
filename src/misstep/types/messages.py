"""The conversation: one type for rollouts, imported logs, served requests and the critic's view."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from pydantic import ConfigDict, with_config

from misstep.core.keys import digest

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
REVIEW = "review"
"""This is the role of a reflection that the planner reads. The end user neither writes nor sees it."""


class Status(StrEnum):
    """A status says what came of a call, as the agent sees it."""

    OK = "ok"
    REUSED = "reused"  # Done in an earlier attempt, and not safe to do twice.
    INVALID = "invalid"  # Never run: malformed, or not matching the tool's schema.
    HELD = "held"  # Never run: the critic held it back.
    ERROR = "error"
    TIMEOUT = "timeout"
    UNKNOWN = "unknown"  # Timed out with side effects, which may or may not have happened.
    DOWN = "down"

    @property
    def ok(self) -> bool:
        return self in (Status.OK, Status.REUSED)


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any] | str
    """The arguments are kept as the text that was written, if that was not a JSON object."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class Message:
    """In an episode, each assistant message is followed by one tool message for each call, in order."""

    role: str
    text: str = ""
    """For a tool message, it is the error of a call that failed."""
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""
    """In an episode, it is the number of the step that the message reports, if any."""
    name: str = ""
    """It names the tool that answered, or the ending (`answer` or `cannot`) that a reply stands for."""
    status: Status | None = None
    result: Any = None
    turn: int | None = None
    """This is the index in `Episode.turns` of the model call that wrote it in the native format."""
    usage: tuple[int, int] | None = None
    """In a log, it is the prompt and completion tokens of the request that the message answered."""


def content_of(text: str, message: Message | None) -> str:
    """Return what is equal for two turns that say the same, whether sampled or written from a solution."""
    return (
        digest([(call.name, call.arguments) for call in message.calls] or message.text) if message else text
    )
