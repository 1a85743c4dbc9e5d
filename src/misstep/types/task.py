"""A task, as the user gives it."""

import re
from collections.abc import Sequence
from operator import not_
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from misstep.core.keys import digest
from misstep.types.messages import Message

LOOK = "..."
"""At this line of a plan, the planner stops to read the results so far."""
PIECE = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[()]""")


class Cannot(str):
    """An agent that declines the task gives this answer, whose text is the reason."""


class Prose(str):
    """This answer was given as a reply in words, which may say more than the value that was asked for."""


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
    """The plans are run one after another on fresh state, to bring it to where this turn left it."""
    messages: list[Message] = Field(default=[], exclude_if=not_)
    """These hold what the agent said and saw. Without them, the plans' calls and results are shown."""


class Task(UserTurn):
    id: str = ""
    setup: dict[str, Any] = {}
    tools: list[str] | None = None
    followups: list[UserTurn] = []
    history: list[PastTurn] = []
    tags: list[str] = []
    # Empty ones are not stored, so that a task which uses none of them keeps its hash.
    system: str = Field(default="", exclude_if=not_)
    messages: list[Message] = Field(default=[], exclude_if=not_)
    """This is the conversation before the goal. Its calls are shown, and are not made again."""
    user: str = Field(default="", exclude_if=not_)
    """This tells `roles.user` about the person that it plays. The agent never sees it."""
    is_logged: bool = Field(default=False, exclude_if=not_)
    """The task was made from a log, so its solution and its list of tools may be out of date."""
    reply: str = Field(default="", exclude=True)
    """These words are known to go with the solution. They are taught, and never graded."""
    place: str = Field(default="", exclude=True)
    """This says where the task was read from, for error messages."""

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
        """Return a hash that is equal for two tasks that ask the same of the same environment."""
        past = [turn.model_dump() for turn in self.history]
        context = self.model_dump(include={"system", "messages", "user"}).items()
        followups = [turn.goal for turn in self.followups]
        return digest(self.goal, self.setup, self.tools, followups, *past, *context)

    def next_turn(self, plans: list[str], messages: Sequence[Message] = ()) -> "Task":
        """Return the first follow-up as a task of its own, after these plans have answered this one."""
        number = len(self.history) + 2
        return self.model_copy(
            update={
                **dict(self.followups[0]),
                "id": f"{self.id.removesuffix(f'#{number - 1}')}#{number}",
                "place": f"{self.place.removesuffix(f', turn {number - 1}')}, turn {number}",
                "followups": self.followups[1:],
                "history": [*self.history, PastTurn(goal=self.goal, plans=plans, messages=list(messages))],
                "reply": "",
            }
        )


def _calls_in(text: str) -> list[str]:
    """Split a solution at each closing bracket, so that calls may share a line or take several."""
    calls, depth, start = [], 0, 0
    for piece in PIECE.finditer(text):
        depth += {"(": 1, ")": -1 if depth else 0}.get(piece[0], 0)
        if piece[0] == ")" and not depth and "(" in text[start : piece.end()]:
            calls += [LOOK] * text[start:].lstrip(" \t\n;,").startswith(LOOK)
            calls.append(re.sub(r"\s*\n\s*", " ", text[start : piece.end()]))
            start = piece.end()
    rest = text[start:].split("\n")  # Kept, so that a check can point at it.
    lines = (line if line == LOOK else line.lstrip(" \t;,.|->*").strip() for line in [*calls, *rest])
    return [line for line in lines if line]
