"""A task, as the user gives it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from misstep.core.keys import digest


class Cannot(str):
    """The answer of an agent that declined the task. Its text is the reason."""


class Task(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    goal: str = Field(pattern=r"\S")
    id: str = ""
    setup: dict[str, Any] = {}
    solution: list[str] | None = None
    answer: Any = None
    tools: list[str] | None = None
    followups: list[str] = []
    tags: list[str] = []
    place: str = Field(default="", exclude=True)
    """Where it was read from, for error messages."""

    @field_validator("solution", mode="before")
    @classmethod
    def _split_lines(cls, value: Any) -> Any:
        return [line for line in value.split("\n") if line.strip()] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _name_by_content(self) -> "Task":
        self.id = self.id or self.fingerprint
        return self

    @property
    def fingerprint(self) -> str:
        """Equal for two tasks that ask the same of the same environment."""
        return digest(self.goal, self.setup, self.tools, self.followups)
