"""What an episode spent."""

from contextvars import ContextVar

from pydantic import BaseModel


class Cost(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0

    def add_call(self, prompt_tokens: int, completion_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens
        self.model_calls += 1


current_cost: ContextVar[Cost | None] = ContextVar("current_cost", default=None)


def record_usage(prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
    """Add a model call made by a tool, checker or reward to the cost of the running episode."""
    if cost := current_cost.get():
        cost.add_call(prompt_tokens, completion_tokens)
