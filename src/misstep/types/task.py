"""A task, as the user gives it."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from misstep.core.keys import digest

PIECE = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[()]""")


class Cannot(str):
    """The answer of an agent that declined the task. Its text is the reason."""


class UserTurn(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    goal: str = Field(pattern=r"\S")
    solution: list[str] | None = None
    answer: Any = None

    @field_validator("solution", mode="before")
    @classmethod
    def _split_calls(cls, value: Any) -> Any:
        return _calls_in(value) if isinstance(value, str) else value


class PastTurn(BaseModel):
    goal: str
    plans: list[str]
    """Run one after another on fresh state, to bring it to where this turn left it."""


class Task(UserTurn):
    id: str = ""
    setup: dict[str, Any] = {}
    tools: list[str] | None = None
    followups: list[UserTurn] = []
    history: list[PastTurn] = []
    tags: list[str] = []
    place: str = Field(default="", exclude=True)
    """Where it was read from, for error messages."""

    @field_validator("followups", mode="before")
    @classmethod
    def _bare_goals(cls, value: Any) -> Any:
        return [{"goal": t} if isinstance(t, str) else t for t in value] if isinstance(value, list) else value

    @model_validator(mode="after")
    def _name_by_content(self) -> "Task":
        self.id = self.id or self.fingerprint
        return self

    @property
    def fingerprint(self) -> str:
        """Equal for two tasks that ask the same of the same environment."""
        past = [turn.model_dump() for turn in self.history]
        return digest(self.goal, self.setup, self.tools, [turn.goal for turn in self.followups], *past)

    def next_turn(self, plans: list[str]) -> "Task":
        """The first follow-up as a task of its own, after these plans have answered this one."""
        number = len(self.history) + 2
        return self.model_copy(
            update={
                **dict(self.followups[0]),
                "id": f"{self.id.removesuffix(f'#{number - 1}')}#{number}",
                "place": f"{self.place.removesuffix(f', turn {number - 1}')}, turn {number}",
                "followups": self.followups[1:],
                "history": [*self.history, PastTurn(goal=self.goal, plans=plans)],
            }
        )


def _calls_in(text: str) -> list[str]:
    """A call ends at its closing bracket, so calls may share a line, and one may take several."""
    calls, depth, start = [], 0, 0
    for piece in PIECE.finditer(text):
        depth += {"(": 1, ")": -1 if depth else 0}.get(piece[0], 0)
        if piece[0] == ")" and not depth and "(" in text[start : piece.end()]:
            calls.append(re.sub(r"\s*\n\s*", " ", text[start : piece.end()]))
            start = piece.end()
    rest = text[start:].split("\n")  # Kept, so that a check can point at it.
    return [call for own in [*calls, *rest] if (call := own.lstrip(" \t;,.|->*").strip())]
