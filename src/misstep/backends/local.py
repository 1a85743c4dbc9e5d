"""The policy of a model that this process holds, whichever engine samples from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from misstep.backends.drafts import Draft, Engine
from misstep.backends.model import Model
from misstep.backends.sampler import Sampler
from misstep.config.schema import Config
from misstep.core.episode import Messages, Turn
from misstep.core.protocols import Policy, Request


@dataclass(frozen=True)
class LocalPolicy:
    sampler: Engine
    adapter: str | None
    constrained: bool = False
    """Hold each reply to its request's pattern."""

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        chat = self.sampler.model.chat
        drafts = [
            Draft(
                chat.encode(r.prompt),
                r.max_tokens,
                r.temperature,
                r.key,
                r.enough,
                r.pattern if self.constrained or r.strict else "",
            )
            for r in requests
        ]
        self.sampler.sample(self.adapter, drafts)
        return [
            Turn(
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
            for request, draft in zip(requests, drafts, strict=True)
        ]

    def fits(self, prompt: Messages, max_tokens: int) -> bool:
        return self.length(prompt) + max_tokens <= self.sampler.model.context

    def length(self, prompt: Messages) -> int:
        return len(self.sampler.model.chat.encode(prompt))


def local_policies(sampler: Engine, adapters: Mapping[str, str | None]) -> dict[str, Policy]:
    """A policy for each role. It starts from an empty cache, so that earlier work cannot affect its sums."""
    sampler.reset()
    return {role: LocalPolicy(sampler, adapter) for role, adapter in adapters.items()}


def load_policies(config: Config, adapters: Mapping[str, Path]) -> dict[str, Policy]:
    """A policy for each role, from its adapter's folder."""
    model = Model(config.model, config.revision, config.runtime)
    for role, folder in adapters.items():
        model.load_adapter(role, folder)
    return local_policies(Sampler(model), {role: role for role in adapters})
