"""Supervised targets, and how much each of their tokens counts."""

import re
from dataclasses import dataclass, field
from functools import partial

from misstep.backends.chat import Chat
from misstep.render import plan as prompts
from misstep.types.episode import Attempt, Episode, Prompt
from misstep.types.reflection import Cause, field_spans
from misstep.types.sample import Sample
from misstep.types.settings import AgentSettings

CHOICES = ("verdict", "step", "cause", "next")


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    text: str
    deciding: list[tuple[int, int]] = field(default_factory=list)
    """Spans of `text` that count extra."""
    unknown: list[tuple[int, int]] = field(default_factory=list)
    """Spans that hold a guess, only to keep the format whole. They are not trained."""


def true_review(episode: Episode, attempt: Attempt, settings: AgentSettings, checklist: str) -> Example:
    """What the critic should say of a graded attempt."""
    truth = attempt.truth
    assert truth
    guessed = not truth.is_solved and truth.cause is None
    guess = Cause.WRONG_TOOL if truth.step else Cause.MISSING_STEP
    text = str(truth.model_copy(update={"cause": guess}) if guessed else truth)
    spans = field_spans(text)
    marks = re.compile(r"(?<=: )(\d+|missing)(?=;|$)").finditer(text, *spans["evidence"])
    log = [step for step in episode.steps if step.attempt <= attempt.index]
    forms = partial(prompts.critic_prompts, settings, log=log, checklist=checklist)
    prompt = next(prompts.in_conversation(settings, episode.task.goal, episode.earlier, forms))
    # The space before a digit is often a token of its own, and is where "missing" is decided against.
    # What follows the mark decides whether there is more to list, such as a change that nobody asked for.
    deciding = [(mark.start() - 1, mark.end() + 1) for mark in marks]
    deciding += [(spans[name][0] - 1, spans[name][1]) for name in CHOICES if name in spans]
    if "advice" in spans:
        deciding += [comma.span() for comma in re.compile(",").finditer(text, *spans["advice"])]
    return Example(prompt, text, deciding, [spans["cause"]] if guessed else [])


def encode(example: Example, chat: Chat, deciding_weight: float) -> Sample:
    ids = chat.encode_reply(example.text)

    def weight(end: int) -> float:
        if any(start < end <= stop for start, stop in example.unknown):
            return 0.0
        return deciding_weight if any(start < end <= stop for start, stop in example.deciding) else 1.0

    return Sample(chat.encode(example.prompt), ids, [*map(weight, chat.ends(ids[:-1])), 1.0])
