"""A request and its reply, apart from the API that carries them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from misstep.data.logs.conversations import Conversation
from misstep.types.messages import ToolCall


@dataclass(frozen=True)
class ToolChoice:
    allowed: Sequence[str] | None = None
    """Only these of the tools may be called, if any are named."""
    is_required: bool = False


@dataclass(frozen=True)
class Asked:
    model: str
    talk: Conversation
    choice: ToolChoice = field(default_factory=ToolChoice)
    is_parallel: bool = True
    schema: dict[str, Any] | None = None
    """A reply in words has to be JSON that fits this."""
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    temperature: float = 0.0
    streams: bool = False


@dataclass
class Reply:
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: tuple[int, int] = (0, 0)
    """These count the tokens read and written for this request."""
    cut: bool = False
    stop: str | None = None
    """The text ended at this one of the request's stop sequences."""
    is_refusal: bool = False
    """The text says why there is no result in the form that was asked for."""
    about: dict[str, Any] = field(default_factory=dict)
