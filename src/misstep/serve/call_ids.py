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
"""The number in the prefix is the format's version."""
MOST_BYTES = 1_000_000


class CarriedTurns(BaseModel):
    """This holds the turns that one response added to an episode."""

    turns: list[Turn] = []
    checklist: Turn | None = None
    asides: list[Turn] = []
    route: str = ""
    is_split: bool = False

    @classmethod
    def since(cls, before: "CarriedTurns", episode: Episode) -> "CarriedTurns":
        return cls(
            turns=[_bare(turn) for turn in episode.turns[len(before.turns) :]],
            checklist=None if before.checklist or not episode.checklist else _bare(episode.checklist),
            asides=[_bare(turn) for turn in episode.asides[len(before.asides) :]],
            route=episode.route,
            is_split=any(attempt.milestone for attempt in episode.attempts),
        )


def new_ids(carried: CarriedTurns, count: int) -> list[str]:
    """Return `count` new call ids, the first of which carries all the turns."""
    packed = base64.urlsafe_b64encode(
        zlib.compress(carried.model_dump_json(exclude_defaults=True).encode(), 9)
    )
    return [f"{PREFIX}{secrets.token_hex(4)}{packed.decode().rstrip('=') * (not n)}" for n in range(count)]


def carried_in(ids: Iterable[str]) -> CarriedTurns:
    whole = CarriedTurns()
    for packed in filter(None, (call_id[len(PREFIX) + 8 :] for call_id in ids)):
        try:
            inflater = zlib.decompressobj()
            part = CarriedTurns.model_validate_json(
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
    """Strip a turn of its prompt, which is made again, and of all tokens but the verdict's.

    That token gives the verdict's confidence.
    """
    kept = slice(0) if (place := verdict_token(turn)) is None else slice(place, place + 1)
    changes = {"prompt": [], "ids": [], "remote_tokens": turn.completion_tokens}
    return turn.model_copy(update=changes | {"logprobs": turn.logprobs[kept], "ends": turn.ends[kept]})
