"""What the models have said so far, carried in the ids of tool calls.

An id is the one thing that every client sends back unchanged. So the server keeps nothing between requests.
"""

import base64
import secrets
import zlib
from collections.abc import Iterable

from pydantic import BaseModel

from misstep.core.errors import UserError
from misstep.render.replies import verdict_token
from misstep.types.episode import Episode, Turn

PREFIX = "call_misstep1_"
"""The number is the format's version."""
MOST_BYTES = 1_000_000


class Said(BaseModel):
    """What one response added."""

    turns: list[Turn] = []
    checklist: Turn | None = None
    asides: list[Turn] = []
    route: str = ""
    is_split: bool = False

    @classmethod
    def since(cls, before: "Said", episode: Episode) -> "Said":
        return cls(
            turns=[_bare(turn) for turn in episode.turns[len(before.turns) :]],
            checklist=None if before.checklist or not episode.checklist else _bare(episode.checklist),
            asides=[_bare(turn) for turn in episode.asides[len(before.asides) :]],
            route=episode.route,
            is_split=any(attempt.milestone for attempt in episode.attempts),
        )


def new_ids(said: Said, count: int) -> list[str]:
    """The first holds it all."""
    packed = base64.urlsafe_b64encode(zlib.compress(said.model_dump_json(exclude_defaults=True).encode(), 9))
    return [f"{PREFIX}{secrets.token_hex(4)}{packed.decode().rstrip('=') * (not n)}" for n in range(count)]


def said_in(ids: Iterable[str]) -> Said:
    whole = Said()
    for packed in filter(None, (own[len(PREFIX) + 8 :] for own in ids)):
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
    """Without its prompt, which is made again, or any token but the one that gives a verdict's confidence."""
    kept = slice(0) if (place := verdict_token(turn)) is None else slice(place, place + 1)
    changes = {"prompt": [], "ids": [], "remote_tokens": turn.completion_tokens}
    return turn.model_copy(update=changes | {"logprobs": turn.logprobs[kept], "ends": turn.ends[kept]})
