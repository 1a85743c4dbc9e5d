"""What the agent loop needs from a model, from tools, and from whoever grades it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from misstep.types.episode import Observation, Prompt, Step, Stop, Turn
from misstep.types.messages import Message
from misstep.types.task import Task
from misstep.types.tools import Tool

Invocation = tuple[str, dict[str, Any]]
"""An invocation is a tool's name and its arguments, with references resolved."""
Pattern = str | dict[str, Any]
"""A pattern is a regular expression or a JSON schema."""


@dataclass(frozen=True)
class Request:
    role: str
    prompt: Prompt
    max_tokens: int
    temperature: float = 0.0
    key: str = ""
    """The key seeds the sample: the same key and prompt give the same text, whatever else is in the batch."""
    enough: Callable[[str], bool] | None = None
    """This is asked at the end of each line whether the rest would go unread. A policy may ignore it."""
    pattern: Pattern = ""
    """This is the reply's format. A policy may ignore this too."""
    strict: bool = False
    """A strict request holds the reply to the pattern, where the policy can."""
    on_text: Callable[[str], object] | None = None
    """A served policy calls this with the text so far, as it grows, from any thread."""


class Policy(Protocol):
    async def complete(self, requests: Sequence[Request]) -> list[Turn]: ...

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        """Return whether the prompt and that many new tokens fit in the context."""
        ...

    def length(self, prompt: Prompt) -> int:
        """Return the prompt's length in tokens."""
        ...


@runtime_checkable
class Recording(Protocol):
    """This policy has a model's logs in place of the model."""

    def turns_for(self, task: Task) -> list[Turn]:
        """Return the turns of the task's log. Raise `Unavailable` if it has none."""
        ...


class Boundless:
    """This is the base of a policy that is no model, such as a person, and so has no context to fill."""

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        return True

    def length(self, prompt: Prompt) -> int:
        return 0


class Environment(Protocol):
    """An environment is a set of tools with fresh state. It forks by reset and replay."""

    tools: dict[str, Tool]
    messages: list[Message]
    """This is the conversation before the goal, without its system prompt."""

    async def begin_attempt(self) -> None: ...

    async def run(self, calls: Sequence[Invocation]) -> list[Observation]:
        """Run one batch: a single call, or several independent read-only ones. May raise `Paused`."""
        ...

    def copy(self) -> AbstractAsyncContextManager["Environment"]:
        """Copy the current state, for a search to try things on. Raise UserError if it cannot be copied."""
        ...


class Inspectable(Environment, Protocol):
    """This environment can be graded. Strategies only ever see the narrower `Environment`."""

    async def state(self) -> Any: ...

    async def inspect(self, function: Callable[[Any], Any]) -> Any:
        """Call `function` with the user's own object."""
        ...


class Watcher(Protocol):
    """A watcher follows the episode, so that it can be graded step by step. It tells the agent nothing."""

    async def attempt_began(self) -> None: ...

    async def step_ended(self, step: Step) -> None: ...

    async def attempt_ended(self) -> None: ...


class Paused(Exception):
    """The episode stops here for now, and can be resumed from its record."""


class Unavailable(Exception):
    """A backend, environment or checker broke. The episode is left out, never scored 0."""


class Halt(Exception):
    """A budget or a breaker stopped the strategy."""

    def __init__(self, stop: Stop, reason: str) -> None:
        super().__init__(reason)
        self.stop = stop
