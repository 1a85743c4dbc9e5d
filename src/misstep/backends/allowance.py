"""Paid calls in training. Each is made once, kept in the run's folder, and counted against a budget."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from misstep.backends.endpoints import RemotePolicy
from misstep.core.errors import UserError
from misstep.core.files import append_line
from misstep.core.keys import digest
from misstep.types.episode import Prompt, Turn
from misstep.types.protocols import Paused, Request

WAIT_SECONDS = 0.02


class Entry(BaseModel):
    version: Literal[1] = 1
    key: str
    turn: Turn


class Allowance:
    def __init__(self, path: Path, budget: float) -> None:
        self._path, self.budget = path, budget
        self._turns = {entry.key: entry.turn for entry in _entries(path)}
        self._reserved: dict[str, float] = {}
        self.spent = sum(turn.price for turn in self._turns.values())
        self.has_refused = False

    @property
    def calls(self) -> int:
        return len(self._turns)

    async def turn(self, policy: RemotePolicy, request: Request) -> Turn:
        """Answer from the record, or make the call if the budget covers the most that it could cost."""
        key, most = digest(request.role, request.prompt), policy.most_for(request)
        while self._reserved and (key in self._reserved or not self._covers(most)):
            await asyncio.sleep(WAIT_SECONDS)  # Those under way will cost less than they have reserved.
        if key not in self._turns:
            if not self._covers(most):
                self.has_refused = True
                raise Paused("the teacher's budget is spent")
            self._reserved[key] = most
            try:
                [turn] = await policy.complete([request])
                self._keep(Entry(key=key, turn=turn.model_copy(update={"prompt": []})))
            finally:
                del self._reserved[key]
        return self._turns[key].model_copy(update={"prompt": request.prompt})

    def _covers(self, price: float) -> bool:
        return self.spent + sum(self._reserved.values()) + price <= self.budget

    def _keep(self, entry: Entry) -> None:
        self._turns[entry.key] = entry.turn
        self.spent += entry.turn.price
        append_line(self._path, entry.model_dump_json())


@dataclass
class Paid:
    """This is an endpoint's policy, asked through an allowance."""

    policy: RemotePolicy
    allowance: Allowance
    is_batched = False

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        return [await self.allowance.turn(self.policy, request) for request in requests]

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        return self.policy.fits(prompt, max_tokens)

    def length(self, prompt: Prompt) -> int:
        return self.policy.length(prompt)


def _entries(path: Path) -> list[Entry]:
    """Read the record, without a last line that a kill cut short."""
    try:
        return [*map(Entry.model_validate_json, path.read_bytes().split(b"\n")[:-1] if path.exists() else ())]
    except ValidationError:
        raise UserError(f"{path}: damaged. Restore it, or delete it to start the budget afresh.") from None
