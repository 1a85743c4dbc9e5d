"""What an episode spent."""

from contextvars import ContextVar

from pydantic import BaseModel


def price_of(prompt_tokens: int, completion_tokens: int, input_price: float, output_price: float) -> float:
    """Return the cost of these tokens, at prices for a million tokens."""
    return (prompt_tokens * input_price + completion_tokens * output_price) / 1e6


class Cost(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    remote_calls: int = 0
    """This counts the model calls that a role made to an endpoint."""
    money: float = 0.0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def add_call(self, prompt_tokens: int, completion_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens
        self.model_calls += 1


current_cost: ContextVar[Cost | None] = ContextVar("current_cost", default=None)


def record_usage(prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
    """Add a model call made by a tool, checker or reward to the cost of the running episode."""
    if cost := current_cost.get():
        cost.add_call(prompt_tokens, completion_tokens)
