"""A completion as it is written, and what an engine that writes them must do."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from misstep.backends.chat import Chat
from misstep.backends.model import Model
from misstep.core.keys import keyed_random
from misstep.types.protocols import Pattern

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass
class Completion:
    prompt: list[int]
    max_tokens: int
    temperature: float = 0.0
    key: str = ""
    enough: Callable[[str], bool] | None = None
    pattern: Pattern = ""
    """The reply is held to this pattern, which all completions with this prompt must share."""
    matcher: "LLMatcher | None" = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ended: bool = False
    cut: bool = False
    done: bool = False
    draws: random.Random = field(init=False)

    def __post_init__(self) -> None:
        self.draws = keyed_random(self.key)

    @property
    def recent(self) -> list[int]:
        return self.prompt[-8:] + self.ids

    def append(self, token: int, logprob: float, chat: Chat) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        if self.matcher:
            self.matcher.consume_token(token)
        self.ended = token in chat.stop_ids
        enough = False
        if self.enough and "\n" in chat.decode([token]):
            enough = self.enough(chat.decode(self.ids).rpartition("\n")[0])
        self.cut = len(self.ids) >= self.max_tokens and not (self.ended or enough)
        self.done = self.ended or enough or self.cut


class Engine(Protocol):
    model: Model

    def sample(self, adapter: str | None, completions: Sequence[Completion]) -> None:
        """Write each completion to its end."""
        ...

    def reset(self) -> None:
        """Drop cached state. Weights change only after this."""
        ...
