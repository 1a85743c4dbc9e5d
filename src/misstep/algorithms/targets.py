"""Supervised targets, and how much each of their tokens counts."""

import re
from dataclasses import dataclass, field

from misstep.backends.chat import Chat
from misstep.render.critic import critic_prompts
from misstep.render.log import Log
from misstep.types.episode import Attempt, Episode, Prompt
from misstep.types.messages import Message
from misstep.types.reflection import Cause, field_spans
from misstep.types.sample import Sample

CHOICES = ("verdict", "step", "cause", "next")


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    text: str
    deciding: list[tuple[int, int]] = field(default_factory=list)
    """These spans of `text` count extra in the loss."""
    unknown: list[tuple[int, int]] = field(default_factory=list)
    """These spans hold a guess, only to keep the format whole. They are not trained."""
    message: Message | None = None
    """In the native format, the chat template writes the target from this."""
    is_choice: bool = False
    """What is to be learned is mostly the first token, such as whether to call a tool or to speak."""
    is_summary: bool = False
    """The message reports finished work, and has no answer to get right. Its wording would fill the loss."""


def oracle_review(episode: Episode, attempt: Attempt, log: Log, checklist: str) -> Example:
    """Return the example that teaches the critic the oracle's reflection on a graded attempt."""
    truth = attempt.truth
    assert truth
    guessed = not truth.is_solved and truth.cause is None
    guess = Cause.WRONG_TOOL if truth.step else Cause.MISSING_STEP
    text = str(truth.model_copy(update={"cause": guess}) if guessed else truth)
    spans = field_spans(text)
    marks = re.compile(r"(?<=: )(\d+|missing)(?=;|$)").finditer(text, *spans["evidence"])
    steps = [step for step in episode.steps if step.attempt <= attempt.index]
    prompt = next(critic_prompts(log, episode, steps, checklist))
    # The space before a digit is often a token of its own, and is where "missing" is decided against.
    # What follows the mark decides whether there is more to list, such as a change that nobody asked for.
    deciding = [(mark.start() - 1, mark.end() + 1) for mark in marks]
    deciding += [(spans[name][0] - 1, spans[name][1]) for name in CHOICES if name in spans]
    if "advice" in spans:
        deciding += [comma.span() for comma in re.compile(",").finditer(text, *spans["advice"])]
    return Example(prompt, text, deciding, [spans["cause"]] if guessed else [])


def encode(example: Example, chat: Chat, deciding_weight: float) -> Sample:
    ids = chat.encode_reply(example.message or example.text)
    if example.message or example.is_choice:
        first = deciding_weight**2 if example.is_choice else 1.0
        rest = 1 / deciding_weight if example.is_summary else 1.0
        return Sample(chat.encode(example.prompt), ids, [first] + [rest] * (len(ids) - 1))

    def weight(end: int) -> float:
        if any(start < end <= stop for start, stop in example.unknown):
            return 0.0
        return deciding_weight if any(start < end <= stop for start, stop in example.deciding) else 1.0

    return Sample(chat.encode(example.prompt), ids, [*map(weight, chat.ends(ids[:-1])), 1.0])
