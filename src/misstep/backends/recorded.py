"""A large model's logs in its place, to size a hierarchy without paying for a call."""

from collections.abc import Sequence
from functools import cached_property

from misstep.config.schema import RoleEndpoint
from misstep.data.logs.tasks import keys_of, logged_key, read_logs
from misstep.types.cost import price_of
from misstep.types.episode import LARGE, PLANNER, Episode, Turn
from misstep.types.messages import ASSISTANT
from misstep.types.protocols import Boundless, Request, Unavailable
from misstep.types.task import Task

KEY = f"roles.{LARGE[PLANNER]}.logs"


class Recorded(Boundless):
    """A task gets its first log, good or bad. To pick the best would flatter the model."""

    is_batched = False

    def __init__(self, endpoint: RoleEndpoint) -> None:
        self._endpoint = endpoint
        self.is_estimated = False
        """Some logs give no `usage`, so their tokens are reckoned from the text's length."""

    async def check(self) -> None:
        _ = self._logs

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        raise Unavailable(f"`{KEY}` can answer only a task that is untouched")

    def has(self, task: Task) -> bool:
        return any(key in self._logs for key in keys_of(task))

    def turns_for(self, task: Task) -> list[Turn]:
        if not self.has(task):
            raise Unavailable(f"`{KEY}` has no log of this task")
        return next(self._logs[key] for key in keys_of(task) if key in self._logs)

    @cached_property
    def _logs(self) -> dict[str, list[Turn]]:
        logs: dict[str, list[Turn]] = {}
        for episode in read_logs(self._endpoint.logs, KEY):
            if (key := logged_key(episode)) not in logs:
                logs[key] = self._turns_in(episode)
                self.is_estimated |= bool(episode.origin and episode.origin.is_estimated)
        return logs

    def _turns_in(self, episode: Episode) -> list[Turn]:
        """Return the model's messages as turns, which share the log's tokens evenly."""
        replies = [m for m in episode.messages[episode.opening :] if m.role == ASSISTANT]
        messages = [m for m in replies if m.calls or m is episode.messages[-1]]
        endpoint, cost, turns = self._endpoint, episode.cost, []
        for place, message in enumerate(messages):
            read, written = (
                (n + place) // len(messages) for n in (cost.prompt_tokens, cost.completion_tokens)
            )
            turns.append(
                Turn(
                    role=LARGE[PLANNER],
                    text=message.text,
                    message=message,
                    stepwise=True,
                    continues=place > 0,
                    model=endpoint.model,
                    is_replayed=True,
                    prompt_tokens=read,
                    remote_tokens=written,
                    price=price_of(read, written, endpoint.input_price, endpoint.output_price),
                )
            )
        return turns
