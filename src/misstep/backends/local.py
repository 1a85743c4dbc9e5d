"""The policy of a model that this process holds, whichever engine samples from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from misstep.backends.completions import Completion, Engine
from misstep.types.episode import Prompt, Turn, is_native
from misstep.types.protocols import Policy, Request

MOST_CHARS_IN_A_TOKEN = 12
"""No real text averages this many. Prose has about four."""


@dataclass(frozen=True)
class LocalPolicy:
    sampler: Engine
    adapter: str | None
    constrained: bool = False
    """A constrained policy holds each reply to its request's pattern."""

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        completions = [self.completion(request) for request in requests]
        self.sampler.sample(self.adapter, completions)
        return [
            self.turn(request, completion) for request, completion in zip(requests, completions, strict=True)
        ]

    def completion(self, request: Request) -> Completion:
        pattern = request.pattern if self.constrained or request.strict else ""
        prompt = self.sampler.model.chat.encode(request.prompt)
        return Completion(
            prompt, request.max_tokens, request.temperature, request.key, request.enough, pattern
        )

    def turn(self, request: Request, completion: Completion) -> Turn:
        chat = self.sampler.model.chat
        text = chat.decode(completion.ids)
        return Turn(
            role=request.role,
            prompt=request.prompt,
            text=text,
            message=chat.template.parse(text, request.prompt[0]["tools"])
            if is_native(request.prompt)
            else None,
            ids=completion.ids,
            logprobs=completion.logprobs,
            ends=chat.ends(completion.ids),
            prompt_tokens=len(completion.prompt),
            cut=completion.cut,
            ended=completion.ended,
        )

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        context = self.sampler.model.context
        # Tokenising megabytes would take seconds, and memory that is never handed back.
        if sum(len(message.get("content") or "") for message in prompt) > MOST_CHARS_IN_A_TOKEN * context:
            return False
        return self.length(prompt) + max_tokens <= context

    def length(self, prompt: Prompt) -> int:
        return len(self.sampler.model.chat.encode(prompt))


def local_policies(sampler: Engine, adapters: Mapping[str, str | None]) -> dict[str, Policy]:
    return {role: LocalPolicy(sampler, adapter) for role, adapter in adapters.items()}
