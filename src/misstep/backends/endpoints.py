"""The policy of a role that an OpenAI-compatible endpoint plays."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from misstep.backends.remote import Remote
from misstep.config.schema import Config, RoleEndpoint
from misstep.core.errors import UserError
from misstep.render.briefs import briefed
from misstep.types import probes
from misstep.types.cost import price_of
from misstep.types.episode import Prompt, Turn
from misstep.types.protocols import Request, Unavailable

CHARS_PER_TOKEN = 3
"""On the low side, since the endpoint's tokenizer is not known."""

log = logging.getLogger(__name__)


class RemotePolicy:
    is_batched = False

    def __init__(self, role: str, endpoint: RoleEndpoint) -> None:
        self._role, self._key, self._endpoint = role, f"roles.{role}", endpoint
        self._remote = Remote(endpoint, self._key)

    async def check(self) -> None:
        try:
            await self._remote.ask(
                [{"role": "user", "content": "Reply with the word ok."}], **self._options(8)
            )
        except Unavailable as error:
            raise UserError(f"`{self._key}`: {error}. Check its `url`, its `model` and the key.") from None

    async def check_adapter(self, probe: probes.Probe) -> None:
        """A server that is not up yet may still come, so that is only a warning."""
        try:
            turn = await self._turn(Request(self._role, probe.prompt, probes.TOKENS))
        except Unavailable as error:
            log.warning("`%s`: its adapter could not be checked, since %s.", self._key, error)
            return
        if (speaker := probe.speaker(turn.text, self._role)) != self._role:
            raise UserError(
                f"`{self._key}`: the server answers as the {speaker}, not as this bundle's {self._role}. "
                "Start it as `misstep export` said, and check the adapter that `model` or `extra_body` names."
            )

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        return list(await asyncio.gather(*map(self._turn, requests)))

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        return self.length(prompt) + max_tokens <= self._endpoint.context

    def length(self, prompt: Prompt) -> int:
        return sum(len(message["content"]) for message in prompt) // CHARS_PER_TOKEN

    async def _turn(self, request: Request) -> Turn:
        endpoint = self._endpoint
        prompt = request.prompt if endpoint.trained else briefed(request.role, request.prompt)
        reply = await self._remote.ask(
            _defused(prompt), **self._options(request.max_tokens, request.temperature)
        )
        # A server that reports no usage must not look free.
        read = reply.prompt_tokens or self.length(prompt)
        written = reply.completion_tokens or len(reply.text) // CHARS_PER_TOKEN
        return Turn(
            role=request.role,
            prompt=request.prompt,
            text=reply.text,
            prompt_tokens=read,
            cut=reply.cut,
            ended=not reply.cut,
            model=endpoint.model,
            remote_tokens=written,
            price=price_of(read, written, endpoint.input_price, endpoint.output_price),
        )

    def _options(self, max_tokens: int, temperature: float = 0.0) -> dict[str, Any]:
        """Hosted models may refuse either, or need room to reason, so only our own adapters get them."""
        own = {"max_tokens": max_tokens, "temperature": temperature} if self._endpoint.trained else {}
        return own | {"extra_body": self._endpoint.extra_body}


def _defused(prompt: Prompt) -> Prompt:
    """A server would read `<|im_end|>` in a tool's output as the control token."""
    return [message | {"content": message["content"].replace("<|", "< |")} for message in prompt]


def remote_policies(config: Config) -> dict[str, RemotePolicy]:
    return {role: RemotePolicy(role, endpoint) for role, endpoint in config.roles.items()}
