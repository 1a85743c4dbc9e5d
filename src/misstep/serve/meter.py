"""A request's own settings, laid over the model calls that answer it."""

import asyncio
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from misstep.serve.asked import Asked, Reply
from misstep.types.episode import LARGE, PLANNER, SOLVER, Prompt, Turn
from misstep.types.protocols import Paused, Policy, Request

WRITERS = (PLANNER, SOLVER, LARGE[PLANNER])
MAY_OPEN_A_CALL = re.compile(r"[<\[{\ufffd]")
"""Words are held back from such a character on. The last is half of one that the next token completes."""


class Meter:
    """The token limit covers every role's tokens, as a reasoning model's covers its thoughts."""

    def __init__(self, asked: Asked, send: Callable[[str], object] | None = None) -> None:
        self.asked, self._send, self._sent = asked, send, ""
        self.read = self.written = 0
        self.is_spent = False
        self.words = ""
        """These are the planner's latest words."""
        self.is_catching_up: Callable[[], object] = bool
        """Turns that only retrace the conversation are neither counted nor shown."""

    def around(self, policies: Mapping[str, Policy], streams: bool = False) -> dict[str, Policy]:
        return {role: _Metered(self, policy, streams) for role, policy in policies.items()}

    def close(self, reply: Reply) -> Reply:
        """Send whatever of the reply has not been sent, and return it as the client has then seen it."""
        reply.tokens, reply.cut = (self.read, self.written), reply.cut or self.is_spent
        text, reply.stop = self._stopped(reply.text)
        if not text.startswith(self._sent):  # Those words came before a call that was never made.
            text = f"{self._sent}\n\n{text}".rstrip()
        if not reply.is_refusal:
            self._say(text)
        return replace(reply, text=text, cut=reply.cut and not reply.stop)

    def hear(self, text: str) -> None:
        words, stop = self._stopped(MAY_OPEN_A_CALL.split(text.lstrip(), 1)[0])
        held = 0 if stop else max(map(len, self.asked.stops), default=1) - 1
        self._say(words[: max(0, len(words) - held)].rstrip())

    def _say(self, words: str) -> None:
        if self._send and words.startswith(self._sent) and words != self._sent:
            self._send(words.removeprefix(self._sent))
            self._sent = words

    def _stopped(self, text: str) -> tuple[str, str | None]:
        found = ((text.index(stop), stop) for stop in self.asked.stops if stop in text)
        end, stop = min(found, default=(len(text), None))
        return text[:end], stop


@dataclass(frozen=True)
class _Metered:
    meter: Meter
    policy: Policy
    streams: bool

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        meter, asked, [request] = self.meter, self.meter.asked, requests
        if meter.is_catching_up():
            return await self.policy.complete(requests)
        left = request.max_tokens if asked.max_tokens is None else asked.max_tokens - meter.written
        is_writer = request.role in WRITERS or request.role == asked.model
        if is_writer and asked.temperature:
            request = replace(request, temperature=asked.temperature, key=secrets.token_hex(8))
        if is_writer and self.streams:
            loop = asyncio.get_running_loop()
            request = replace(request, on_text=lambda text: loop.call_soon_threadsafe(meter.hear, text))
        if left > 0:
            [turn] = await self.policy.complete([replace(request, max_tokens=min(left, request.max_tokens))])
            meter.read, meter.written = (
                meter.read + turn.prompt_tokens,
                meter.written + turn.completion_tokens,
            )
            is_shown = request.role == asked.model or isinstance(request.pattern, dict)
            meter.words = turn.message.text if turn.message else turn.text if is_shown else meter.words
            if not (turn.cut and asked.max_tokens and left <= request.max_tokens):
                return [turn]
        meter.is_spent = True
        raise Paused

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        return self.policy.fits(prompt, max_tokens)

    def length(self, prompt: Prompt) -> int:
        return self.policy.length(prompt)
