"""Shadow mode's own work: asking what the pair would have done, and recording each turn with its review.

It has a thread of its own, so that no client waits for it or sees it fail.
"""

import asyncio
import logging
import math
import queue
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from misstep.core.errors import describe
from misstep.core.values import shorten
from misstep.data.logs.conversations import Conversation, read_conversation
from misstep.data.logs.episodes import episodes_of, last_turn
from misstep.data.redaction import Redactor
from misstep.serve.apis.base import Api
from misstep.serve.asked import Asked
from misstep.serve.client_tools import Offer, action_of
from misstep.serve.meter import Meter
from misstep.serve.moves import next_move
from misstep.serve.pair import Runtime
from misstep.serve.recording import Recorder
from misstep.serve.wire import parsed
from misstep.types.episode import CRITIC, PLANNER, ROLES, Comparison, Episode
from misstep.types.messages import ASSISTANT, USER, Message
from misstep.types.plan import Call
from misstep.types.reflection import Reflection

RECORD = "shadow.jsonl"
PATIENCE_SECONDS = 600.0
"""A turn whose calls have had no results for this long is recorded as it stands."""
MOST_OPEN = 1000
SHOWN_CHARS = 400
log = logging.getLogger(__name__)


@dataclass
class _Turn:
    talk: Conversation = field(default_factory=Conversation)
    comparisons: list[Comparison] = field(default_factory=list)
    since: float = 0.0


class Watcher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._most_waiting = runtime, runtime.config.serve.max_queue
        self._recorder = Recorder(Path(runtime.config.serve.record or RECORD))
        self._open: dict[str, _Turn] = {}
        """These turns wait for results, each under its last call's id."""
        self._seen: queue.SimpleQueue[tuple[type[Api], bytes, bytes] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def see(self, api: type[Api], request: bytes, response: bytes) -> None:
        self._seen.put((api, request, response))

    def close(self) -> None:
        """Finish with what has been seen, and record the turns that are still open."""
        self._seen.put(None)
        self._thread.join()

    def _work(self) -> None:
        with asyncio.Runner() as runner:
            while True:
                with suppress(queue.Empty):
                    if (seen := self._seen.get(timeout=PATIENCE_SECONDS / 10)) is None:
                        break
                    try:
                        runner.run(self._watch(*seen))
                    except Exception as error:
                        log.warning("A request was passed on, but not recorded (%s).", type(error).__name__)
                self._record_open(time.monotonic() - PATIENCE_SECONDS)
        self._record_open(math.inf)

    async def _watch(self, api: type[Api], request: bytes, response: bytes) -> None:
        lines = (line[5:].strip() for line in response.splitlines() if line.startswith(b"data:"))
        events = [parsed(line) for line in lines if line != b"[DONE]"]
        body = parsed(request)
        talk = read_conversation(
            {"request": body, "response": api.joined(events) if events else parsed(response)}
        )
        start = max(place for place, message in enumerate(talk.messages) if message.role == USER)
        *earlier, reply = talk.messages
        ids = [call.id for message in earlier[start:] for call in message.calls]
        turn = self._open.pop(ids[-1], _Turn()) if ids else _Turn()
        for before, message in zip(turn.talk.messages, earlier, strict=False):
            message.usage = before.usage if message.role == ASSISTANT else None
        turn.talk, turn.since, review = talk, time.monotonic(), None
        # When it falls behind, it only records, so that the queue stays short.
        if self._seen.qsize() < self._most_waiting and not talk.unread:
            try:
                turn.comparisons.append(await self._compare(replace(talk, messages=earlier), reply))
                if not reply.calls and CRITIC in self._runtime.policies:
                    review = (await self._runtime.review(last_turn(talk))).reflections[-1]
            except Exception as error:
                log.warning("A request was recorded, but not compared (%s).", describe(error))
        if reply.calls:
            if (key := reply.calls[-1].id) in self._open:  # Some servers number their calls.
                self._record(self._open.pop(key))
            self._open[key] = turn
        else:
            self._record(turn, review)

    async def _compare(self, talk: Conversation, reply: Message) -> Comparison:
        runtime = self._runtime
        offer = Offer(
            [tool for tool in talk.tools if tool.get("type") in (None, "function", "custom")],
            runtime.known,
            None,
        )
        pair = {role: policy for role, policy in runtime.policies.items() if role in ROLES}
        move = await next_move(runtime, offer, Meter(Asked("", talk)), pair)
        wanted = [(offer.client_names[name], arguments) for name, arguments in move.env.wanted]
        ours = {action_of(*call) for call in wanted}
        theirs = {action_of(call.name, call.arguments) for call in reply.calls}
        has_replied = move.episode.status != "partially completed"
        # Calls that could go together may be made one at a time.
        agrees = (ours <= theirs or theirs <= ours) if ours and theirs else ours == theirs and has_replied
        proposed = "; ".join(str(Call(0, name, kwargs=arguments)) for name, arguments in wanted)
        return Comparison(
            agrees=agrees,
            confidence=_confidence(move.episode, bool(wanted)) * bool(wanted or has_replied),
            proposed=proposed or move.episode.reply or move.episode.status,
            usage=reply.usage,
        )

    def _record_open(self, before: float) -> None:
        while self._open and (len(self._open) > MOST_OPEN or next(iter(self._open.values())).since < before):
            self._record(self._open.pop(next(iter(self._open))))

    def _record(self, turn: _Turn, review: Reflection | None = None) -> None:
        try:
            redactor = Redactor(personal=False)
            episode = next(episodes_of(f"shadow-{secrets.token_hex(6)}", turn.talk, redactor, only_last=True))
            assert episode.origin
            episode.origin.comparisons = [
                each.model_copy(update={"proposed": shorten(redactor.clean(each.proposed), SHOWN_CHARS)})
                for each in turn.comparisons
            ]
            episode.origin.review = review and Reflection.model_validate(
                redactor.clean(review.model_dump(mode="json"))
            )
            self._recorder.append(episode)
        except Exception as error:
            log.warning("A conversation was not recorded (%s).", describe(error))


def _confidence(episode: Episode, has_calls: bool) -> float:
    """Return the planner's probability for its calls. For a reply, the critic's, or that of replying."""
    if not has_calls and episode.reflections:
        return episode.reflections[-1].score
    logprobs = next((turn.logprobs for turn in reversed(episode.turns) if turn.role == PLANNER), [])
    return math.exp(sum(logprobs if has_calls else logprobs[:1]))
