"""Steps and earlier turns as lines of text, for the plan format and the critic.

Each step takes one line, so that a tool's output can never pass for another step or for a verdict.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

from misstep.core.values import as_json, one_line, shorten
from misstep.render.shortening import result_limits, shorten_result
from misstep.types.episode import Earlier, Episode, Step
from misstep.types.messages import ASSISTANT, USER, Status
from misstep.types.plan import Call
from misstep.types.settings import AgentSettings, Format

COMPACT_CHARS = 40
TO_COME = 0
"""No step has this number, so it stands for the next."""
NOT_RUN_AGAIN = " (done before, not run again)"


def log_line(step: Step, limit: int | None) -> str:
    return Log(Format.PLAN, AgentSettings.model_construct()).line(step, limit)


@dataclass(frozen=True)
class Log:
    format: Format
    settings: AgentSettings

    def forms(self, episode: Episode, steps: Sequence[Step] | None) -> Iterator[tuple[str, list[str]]]:
        """Yield the goal under its earlier turns, and the steps' lines: in full, then ever more compact.

        Long results are shortened first. Then earlier turns go, then older results, and last whole steps.
        """
        earlier, goal, most = episode.earlier, episode.task.goal, self.settings.max_result_chars
        remarks = _remarks(episode) if self.format is Format.NATIVE else {}
        results = [step.result for step in [*(s for turn in earlier for s in turn.steps), *(steps or ())]]

        def lines(limit: int | None) -> list[str]:
            shown = ([*remarks.get(step.number, ()), self.line(step, limit)] for step in steps or ())
            return [] if steps is None else [*chain(*shown)] or ["(no steps)"]

        def after(turns: Sequence[Earlier], limit: int | None) -> str:
            past = [line for turn in turns for line in self._past(turn, limit)]
            return "\n".join([*past, f"now: {goal}"]) if past else goal

        limit = most
        for limit in [most] if self.format is Format.PLAN_V1 else result_limits(most, results):
            yield after(earlier, limit), lines(limit)
        short = min(limit or COMPACT_CHARS, COMPACT_CHARS)
        for start in fewer(len(earlier)) if earlier else ():
            yield after(earlier[start:], short), lines(limit)
        yield from ((goal, compact) for compact in (self._compact(steps, limit, short) if steps else ()))

    def line(self, step: Step, limit: int | None) -> str:
        # A native planner wrote values, and the references in `call` were only inferred from them.
        is_literal = self.format is Format.NATIVE and step.arguments
        call = Call(0, step.tool, kwargs=step.arguments) if is_literal else step.call
        return f"{step.number}. {call} -> {self._seen(step, limit)}"

    def said_before(self, episode: Episode, step: Step) -> list[str]:
        """Return what was said just before the step, which need not have run yet."""
        remarks = _remarks(episode)
        return remarks.get(step.number, remarks[TO_COME]) if self.format is Format.NATIVE else []

    def _compact(self, steps: Sequence[Step], limit: int | None, short: int) -> Iterator[list[str]]:
        last = [step for step in steps if step.attempt == steps[-1].attempt]
        older, whole = steps[: -len(last)], [self.line(step, limit) for step in last]
        lines = [self.line(step, short) for step in steps]
        yield [*lines[: len(older)], *whole]
        if older and self.settings.max_prompt_tokens:
            summaries = [self._summary([*attempt]) for _, attempt in groupby(older, lambda s: s.attempt)]
            yield [*summaries, *whole]
            yield [*summaries, *lines[len(older) :]]
        yield lines
        for dropped in range(1, len(lines) + 1):
            yield [f"({dropped} earlier steps left out)", *lines[dropped:]]

    def _past(self, turn: Earlier, limit: int | None) -> list[str]:
        """Write an earlier turn without numbers, since a plan cannot refer to that turn's results."""
        calls = (f"{Call(0, s.tool, kwargs=s.arguments)} -> {self._seen(s, limit)}" for s in turn.steps)
        reply = [f"said: {one_line(turn.reply)}"] if turn.reply and self.format is not Format.PLAN_V1 else []
        return [f"earlier: {one_line(turn.goal)}", *calls, *reply]

    def _seen(self, step: Step, limit: int | None) -> str:
        if not step.ok:
            seen = f"error: {shorten(one_line(step.error), limit or len(step.error))}"
        elif step.result in (None, "ok"):
            seen = "ok"
        elif limit and (self.format is Format.PLAN_V1 or limit <= COMPACT_CHARS):
            seen = shorten(as_json(step.result), limit)
        else:
            seen = shorten_result(step.result, limit)
        return seen + NOT_RUN_AGAIN * (step.status is Status.REUSED)

    def _summary(self, attempt: Sequence[Step]) -> str:
        """Write an attempt on one line, with each step's number so that its result can still be used."""
        failed = next((step for step in attempt if not step.ok), None)
        done = ", ".join(f"{step.number}. {step.tool}" for step in attempt if step.ok) or "nothing"
        ending = f"; {failed.number}. {failed.tool} -> {self._seen(failed, COMPACT_CHARS)}" if failed else ""
        return f"(earlier: {done}{ending})"


def fewer(count: int) -> Iterator[int]:
    """Yield how many of `count` turns to drop, up to all, in strides that keep a long history quick."""
    dropped = 0
    while dropped < count:
        yield dropped
        dropped += 1 + (count - dropped) // 8
    yield count


def _remarks(episode: Episode) -> dict[int, list[str]]:
    """Collect what the agent and the user said after the goal, by the step that followed it."""
    remarks: dict[int, list[str]] = {}
    pending: list[str] = []
    for message in episode.messages[episode.opening + 1 :]:
        if message.call_id:
            remarks[int(message.call_id)], pending = pending, []
        elif message.text and message.role in (USER, ASSISTANT):
            pending.append(f"{'user' if message.role == USER else 'said'}: {one_line(message.text)}")
    return remarks | {TO_COME: pending}
