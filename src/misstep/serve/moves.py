"""Finding the agent's next move in a conversation whose tools the client runs.

The episode is played again from the top on what the conversation holds, and pauses at the first calls that
have no results. Where it would not have made the conversation's calls, it takes them as given and goes on.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from misstep.core.errors import UserError
from misstep.data.logs.conversations import Conversation
from misstep.data.logs.episodes import last_turn
from misstep.serve.call_ids import PREFIX, V1_PREFIX, Said, packed_in
from misstep.serve.client_tools import ClientTools, Offer, as_if_made
from misstep.serve.meter import Meter
from misstep.serve.pair import Runtime
from misstep.types.episode import Episode, Stop
from misstep.types.messages import ASSISTANT, SYSTEM, USER
from misstep.types.protocols import Policy, Unavailable
from misstep.types.settings import Format


@dataclass(frozen=True)
class Move:
    episode: Episode
    env: ClientTools
    """Its `wanted` holds the calls to make, if the episode has not ended."""
    before: Said


async def next_move(runtime: Runtime, offer: Offer, meter: Meter, policies: Mapping[str, Policy]) -> Move:
    talk = offer.renamed(meter.asked.talk)
    start = max(place for place, message in enumerate(talk.messages) if message.role == USER) + 1
    logged = _checked(talk, start)
    task = runtime.task_in(logged)
    for said in _ways(runtime, talk, start, is_narrowed=meter.asked.choice.allowed is not None):
        begun = last_turn(replace(talk, messages=talk.messages[: start + said.taken_over]))
        env = ClientTools(
            offer.tools, task.messages, logged.steps[len(begun.steps) :], runtime.config.agent.align_arguments
        )
        meter.is_catching_up = env.made.__len__
        spec = runtime.spec(
            task,
            begun=as_if_made(begun, runtime.known | offer.tools),
            script=said.turns,
            **said.model_dump(include={"route", "is_split"}),
            checklist=said.checklist,
            asides=said.asides,
        )
        episode = await runtime.loop.run(spec, env, policies)
        if episode.stop is Stop.BROKEN:
            raise Unavailable(episode.excluded)
        if not env.made and (env.wanted or episode.has_ended or meter.is_spent):
            break
    else:
        raise UserError(f"This conversation does not fit this agent ({episode.reason}). Start a new one.")
    if episode.stop is Stop.OUT_OF_CONTEXT and not episode.turns:
        raise UserError("The system prompt, tools and last message do not fit in the context. Shorten them.")
    return Move(episode, env, said)


def _ways(runtime: Runtime, talk: Conversation, start: int, is_narrowed: bool) -> Iterator[Said]:
    """Yield what to replay, from the most faithful way to one that fits any conversation."""
    ids = [call.id for message in talk.messages[start:] for call in message.calls]
    if ids and not is_narrowed:
        if ids[-1] in runtime.recent:
            yield runtime.recent[ids[-1]]
        elif all(call_id.startswith((PREFIX, V1_PREFIX)) for call_id in ids):
            said = packed_in(ids)
            # A native conversation shows all that the planner wrote, but a plan has to be written again.
            if said.turns or runtime.config.format is not Format.NATIVE:
                yield said
    yield Said(taken_over=len(talk.messages) - start)


def _checked(talk: Conversation, start: int) -> Episode:
    """Return the last user turn, if each of its calls has one result."""
    counts: Counter[str] = Counter()
    logged = last_turn(talk, counts)
    if counts["results with no call"]:
        raise UserError("A tool message answers a call that was never made, or one that has its result.")
    ids = [call.id for message in talk.messages[start:] for call in message.calls]
    answered = {message.call_id for message in talk.messages[start:]}
    if missing := [number for number, call_id in enumerate(ids, 1) if call_id not in answered]:
        raise UserError(f"Tool call {missing[0]} has no result. Add one with the call's id.")
    if next(message for message in reversed(talk.messages) if message.role != SYSTEM).role == ASSISTANT:
        raise UserError("Going on from the assistant's own message is not supported. End with the user's.")
    return logged
