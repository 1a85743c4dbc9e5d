"""The policy of a model that this process holds, whichever engine samples from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from misstep.backends.drafts import Draft, Engine
from misstep.core.episode import Messages, Turn
from misstep.core.protocols import Policy, Request


@dataclass(frozen=True)
class LocalPolicy:
    sampler: Engine
    adapter: str | None
    constrained: bool = False
    """Hold each reply to its request's pattern."""

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        drafts = [self.draft(request) for request in requests]
        self.sampler.sample(self.adapter, drafts)
        return [self.turn(request, draft) for request, draft in zip(requests, drafts, strict=True)]

    def draft(self, request: Request) -> Draft:
        pattern = request.pattern if self.constrained or request.strict else ""
        prompt = self.sampler.model.chat.encode(request.prompt)
        return Draft(prompt, request.max_tokens, request.temperature, request.key, request.enough, pattern)

    def turn(self, request: Request, draft: Draft) -> Turn:
        chat = self.sampler.model.chat
        return Turn(
            role=request.role,
            prompt=request.prompt,
            text=chat.decode(draft.ids),
            ids=draft.ids,
            logprobs=draft.logprobs,
            ends=chat.ends(draft.ids),
            prompt_tokens=len(draft.prompt),
            cut=draft.cut,
            ended=draft.ended,
        )

    def fits(self, prompt: Messages, max_tokens: int) -> bool:
        return self.length(prompt) + max_tokens <= self.sampler.model.context

    def length(self, prompt: Messages) -> int:
        return len(self.sampler.model.chat.encode(prompt))


def local_policies(sampler: Engine, adapters: Mapping[str, str | None]) -> dict[str, Policy]:
    """A policy for each role. It starts from an empty cache, so that earlier work cannot affect its sums."""
    sampler.reset()
    return {role: LocalPolicy(sampler, adapter) for role, adapter in adapters.items()}
