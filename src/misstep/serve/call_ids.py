"""Tool calls' ids, and what the models had said when each call was made.

A conversation is all that a server needs to go on. What it remembers here spares it work, and keeps the
critic's reviews, which the client never sees.
"""

import base64
import secrets
import zlib
from collections import OrderedDict
from collections.abc import Iterable

from pydantic import BaseModel

from misstep.core.errors import UserError
from misstep.types.episode import Episode, Turn

PREFIX, V1_PREFIX = "call_misstep2_", "call_misstep1_"
MOST_BYTES = 1_000_000
REMEMBERED = 5_000


class Said(BaseModel):
    """This holds an episode's turns so far, without their prompts. An id of version 1 has some inside."""

    turns: list[Turn] = []
    checklist: Turn | None = None
    asides: list[Turn] = []
    route: str = ""
    is_split: bool = False
    taken_over: int = 0
    """This many messages after the goal came before the first of the turns."""

    def up_to(self, episode: Episode) -> "Said":
        return Said(
            turns=[*self.turns, *map(_bare, episode.turns[len(self.turns) :])],
            checklist=episode.checklist and _bare(episode.checklist),
            asides=[*map(_bare, episode.asides)],
            route=episode.route,
            is_split=any(attempt.milestone for attempt in episode.attempts),
            taken_over=self.taken_over,
        )


class Recent(OrderedDict[str, Said]):
    def new_ids(self, said: Said, count: int) -> list[str]:
        ids = [f"{PREFIX}{secrets.token_hex(12)}" for _ in range(count)]
        self.update(dict.fromkeys(ids, said))
        while len(self) > REMEMBERED:
            self.popitem(last=False)
        return ids


def plain_id() -> str:
    """Return an id for a call that no episode made."""
    return f"call_{secrets.token_hex(12)}"


def packed_in(ids: Iterable[str]) -> Said:
    """Return what the ids of version 1 among these carry."""
    whole = Said()
    for packed in filter(None, (key[len(V1_PREFIX) + 8 :] for key in ids if key.startswith(V1_PREFIX))):
        try:
            inflater = zlib.decompressobj()
            part = Said.model_validate_json(
                inflater.decompress(base64.urlsafe_b64decode(packed + "=="), MOST_BYTES)
            )
            if not inflater.eof:
                raise ValueError
        except (ValueError, zlib.error):
            raise UserError("A tool call's id was cut or changed. Send each id back whole.") from None
        whole.turns += part.turns
        whole.asides += part.asides
        whole.checklist, whole.route = whole.checklist or part.checklist, part.route
        whole.is_split |= part.is_split
    return whole


def _bare(turn: Turn) -> Turn:
    return turn.model_copy(update={"prompt": []})
