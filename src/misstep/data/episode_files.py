"""Files of episodes, one to a line, in every version that misstep has written."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from misstep.core.errors import UserError
from misstep.core.files import check_version, read_json_lines, write_text
from misstep.core.values import as_json
from misstep.types.episode import VERSION, Earlier, Episode, messages_of
from misstep.types.messages import ASSISTANT, USER, Message
from misstep.types.settings import Format

LONG_CONTEXT = 64
"""Past this many messages, a line refers to the line before for those that they share."""


def write_episodes(path: Path, episodes: Iterable[Episode]) -> None:
    write_text(path, "".join(episode.model_dump_json() + "\n" for episode in episodes))


def conversation_lines(episodes: Iterable[Episode]) -> Iterator[str]:
    """Write the turns of one conversation so that the file grows with its length, and not with the square."""
    before: Episode | None = None
    for episode in episodes:
        if before and len(before.messages) > LONG_CONTEXT:
            line = episode.model_copy(update={"messages": episode.messages[len(before.messages) :]})
            yield f'{{"after":{as_json(before.id)},{line.model_dump_json()[1:]}\n'
        else:
            yield episode.model_dump_json() + "\n"
        before = episode


def read_episodes(path: str | Path) -> Iterator[Episode]:
    """Yield the episodes in a JSONL file that misstep wrote."""
    before: Episode | None = None
    for place, data in read_json_lines(Path(path)):
        if isinstance(data, dict) and "messages" in data and "task" not in data:
            raise UserError(f"{place}: this is a chat log. Turn it into episodes with `misstep import`.")
        check_version(place, data.get("version") if isinstance(data, dict) else None, VERSION)
        try:
            episode = episode_from(data)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise UserError(
                f"{place}: not an episode (`{key}`: {first['msg']}). Remove or restore this line."
            ) from None
        if "after" in data:
            if not before or before.id != data["after"]:
                raise UserError(
                    f"{place}: this goes on from episode {data['after']}. Put that line before it."
                )
            episode.messages[:0] = before.messages
        yield (before := episode)


def episode_from(data: dict[str, Any]) -> Episode:
    """Validate a stored episode. Version 1 had no messages or scores, so they are made from its steps."""
    episode = Episode.model_validate(data)
    if episode.version > 1:
        return episode
    context: list[Message] = []
    episode._stored_earlier = [*map(Earlier.model_validate, data.get("earlier") or [])]
    for turn in episode.earlier:
        context += [Message(USER, turn.goal), *messages_of(turn.steps)]
    episode.begin("", context)
    episode.messages += messages_of(episode.steps)
    if episode.origin and episode.origin.reply:
        episode.messages.append(Message(ASSISTANT, episode.origin.reply))
    episode.version, episode.format = VERSION, Format.PLAN_V1
    episode.score = None if episode.success is None else float(episode.success)
    for attempt in episode.attempts:
        attempt.score = None if attempt.success is None else float(attempt.success)
    return episode
