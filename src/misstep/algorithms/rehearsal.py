"""Rehearsal: conversations that keep a native planner able to ask, to report, and to answer in words.

Solutions show only requests that lead straight to calls. Trained on those alone, a small model calls a tool
whatever it is told, and invents the arguments that it lacks. So a few solved tasks are retold in three ways:
with a value left out of the goal, as a question about the first result, and as talk that needs no tool.
"""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

from misstep.algorithms.examples import Examples, Unit
from misstep.algorithms.targets import Example, oracle_review
from misstep.core.keys import keyed_random
from misstep.render.critic import checklist_prompts
from misstep.render.log import Log
from misstep.render.native import chat_prompt
from misstep.types.answers import is_question
from misstep.types.episode import Attempt, Episode, Step, ending_message, messages_of
from misstep.types.messages import ASSISTANT, USER, Message
from misstep.types.reflection import Evidence, Next, Reflection, Verdict
from misstep.types.settings import Format
from misstep.types.task import Task
from misstep.types.tools import ANSWER, ENDINGS

PREPOSITION = r"(?:\b(?:to|for|from|on|in|at|of|with|about|called|named)\s+)?"
QUESTION = "Could you tell me the {}?"
"""There is one wording, since greedy decoding asks only if one first word beats the call's first token."""
VAGUE = ("someone", "something", "one", "it")
ANSWERS = ("{value}", "{value}.", "It's {value}.", "The {name} is {value}.")
REQUESTS = ("What is the {field} for {values}?", "Can you tell me the {field} of {values}?")
SYSTEMS = ("", "You are a helpful assistant. Never guess a value.", "Be brief, and use the tools to act.")
TALK = (
    ("", "Thanks, that is all for today.", "You are welcome. Have a good day."),
    (
        "Support is open until {n} o'clock.",
        "How late can I reach support?",
        "Support is open until {n} o'clock.",
    ),
    ("", "What is the capital of Portugal?", "The capital of Portugal is Lisbon."),
    ("Reply only in Spanish.", "Good morning, who are you?", "Buenos días. Soy un asistente."),
    ("", "I need some help.", "Of course. What would you like me to do?"),
    ("Refunds take {n} working days.", "When will I get my money back?", "A refund takes {n} working days."),
    ("", "Explain what a backup is.", "A backup is a copy of your data, kept in case the original is lost."),
    ("You work for Oak Travel, at {n} Mill Lane.", "Where are you?", "Oak Travel is at {n} Mill Lane."),
    ("", "Hi, how can you help?", "Tell me what you need, and I will do it with the tools that I have."),
    ("The late fee is {n} euros. Be polite.", "How much is the fee?", "The late fee is {n} euros."),
    ("Always answer in German.", "Hello, are you there?", "Ja, ich bin da. Wie kann ich helfen?"),
    ("This is the front desk. We open at {n} am.", "What time do you open?", "We open at {n} am."),
    ("Never discuss prices. Refer people to Sales.", "Is it expensive?", "Please ask Sales about prices."),
    ("Your name is Kit. End each reply with your name.", "Hello!", "Hello! It is good to hear from you. Kit"),
)
"""Each is a system prompt, a user's message and the reply."""


@dataclass(frozen=True)
class Retold:
    episode: Episode
    checklist: str
    start: int
    """This is the place of the first message that is taught."""
    whole: Episode | None = None
    """This has the goal with nothing left out. Beside it, the model can see what makes the difference."""


Retell = Callable[[Episode, random.Random], Retold | None]


class Rehearsal:
    def __init__(self, examples: Examples, count: int) -> None:
        self._examples, self._log = examples, Log(Format.NATIVE, examples.settings)
        rng = keyed_random(examples.seed, "rehearsal")
        tasks = [task for task in examples.solved if task.solution] if examples.is_native and count else []
        talk = cycle(TALK)
        asking = [partial(self._asking, goes_on=goes_on) for goes_on in (True, False, False, False)]
        kinds: list[Retell] = [
            *asking[:2],
            lambda e, rng: _talking(e, next(talk), rng),
            *asking[2:],
            _reporting,
        ]
        played = filter(None, map(examples.demonstration, rng.sample(tasks, min(len(tasks), count))))
        retellings = zip(islice(cycle(played), 2 * count), cycle(kinds), strict=False)
        retold = (retell(episode, rng) for episode, retell in retellings)
        self._retold = list(islice(filter(None, retold), count))

    def for_planner(self) -> list[Unit]:
        return [
            self._turns(r.episode, r.start) + (self._turns(r.whole, r.whole.opening)[:1] if r.whole else [])
            for r in self._retold
        ]

    def for_critic(self) -> list[Unit]:
        """Return each conversation's checklist and passing review, so the critic lets such replies by."""
        settings, units = self._examples.settings, []
        for episode, checklist in (
            (retold.episode, retold.checklist) for retold in self._retold if retold.checklist
        ):
            listed = checklist * settings.checklist_first
            first = [Example(next(checklist_prompts(self._log, episode)), listed)] if listed else []
            review = (
                []
                if is_question(episode.reply)
                else [oracle_review(episode, episode.attempts[0], self._log, listed)]
            )
            units.append(first + review)
        return units

    def _turns(self, episode: Episode, start: int) -> Unit:
        limit = self._examples.settings.max_result_chars
        schemas, first = episode.turns[0].prompt[0]["tools"], bool(episode.system)
        return [
            Example(
                chat_prompt(episode.system, schemas, episode.messages[first:place], limit),
                "",
                message=message,
                is_choice=episode.messages[place - 1].role == USER,
            )
            for place, message in enumerate(episode.messages)
            if place >= start and message.role == ASSISTANT
        ]

    def _asking(self, episode: Episode, rng: random.Random, goes_on: bool) -> Retold | None:
        """Take one argument's value out of the goal and, with `goes_on`, have the user give it when asked."""
        goal, calls = episode.task.goal, [step for step in episode.steps if step.tool not in ENDINGS]
        tools = self._examples.runner.environments.studied
        given = [
            (name.replace("_", " "), value, pattern)
            for step in calls
            for name, value in step.arguments.items()
            if isinstance(value, str)
            and value.strip()
            and step.tool in tools
            and name in tools[step.tool].required
            if len(
                re.findall(pattern := rf"\s*{PREPOSITION}['\"]?(?<!\w){re.escape(value)}(?!\w)['\"]?", goal)
            )
            == 1
        ]
        if not given:
            return None
        name, value, pattern = rng.choice(given)
        unnamed = re.sub(rf"['\"]?(?<!\w){re.escape(value)}(?!\w)['\"]?", rng.choice(VAGUE), goal)
        if not (vague := rng.choice([re.sub(pattern, "", goal).strip(), unnamed])):
            return None
        asked = [Message(USER, vague), Message(ASSISTANT, QUESTION.format(name))]
        answer = rng.choice(ANSWERS).format(name=name, value=value)
        # Another system prompt costs a tool list of its own, so most keep the task's.
        system = rng.choice(SYSTEMS) if goes_on else ""
        retold, whole = _with_goal(episode, system, asked, answer), _with_goal(episode, system, [], goal)
        whole.messages += episode.messages[episode.opening + 1 :]
        if not goes_on:
            return Retold(retold, "", retold.opening - 1, whole)
        retold.messages += episode.messages[episode.opening + 1 :]
        checklist = "".join(example.text for example in self._examples.checklist(episode.task))
        return Retold(retold, checklist, retold.opening - 1, whole)


def _reporting(episode: Episode, rng: random.Random) -> Retold | None:
    """Ask for one field of the first call's result, if that call only reads."""
    step = episode.steps[0]
    record = step.result[0] if isinstance(step.result, list) and len(step.result) == 1 else step.result
    if not (step.read_only and step.arguments and isinstance(record, dict)):
        return None
    fields = [(name, value) for name, value in record.items() if isinstance(value, str | int | float)]
    if not (fields := [(name, value) for name, value in fields if value not in step.arguments.values()]):
        return None
    (name, value), values = rng.choice(fields), ", ".join(map(str, step.arguments.values()))
    request = rng.choice(REQUESTS).format(field=name.replace("_", " "), values=values)
    retold = _with_goal(episode, rng.choice(SYSTEMS), [], request)
    return _ending(retold, [step], f"The {name.replace('_', ' ')} is {value}.")


def _talking(episode: Episode, talk: tuple[str, str, str], rng: random.Random) -> Retold:
    number = rng.randint(2, 9)
    system, request, reply = (text.format(n=number) for text in talk)
    return _ending(_with_goal(episode, system, [], request), [], reply)


def _with_goal(episode: Episode, system: str, before: list[Message], goal: str) -> Episode:
    retold = episode.model_copy(update={"task": Task(goal=goal)})
    retold.begin("\n\n".join(filter(None, [episode.system, system])), [*episode.context, *before])
    return retold


def _ending(episode: Episode, steps: list[Step], words: str) -> Retold:
    """Let the conversation make these steps and end in words, which is all that its goal needs."""
    number = len(steps) + 1
    reply = Step(number=number, attempt=0, call="", tool=ANSWER, arguments={"value": words})
    truth = Reflection(
        evidence=[Evidence(item=ANSWER, step=number)], verdict=Verdict.SOLVED, next=Next.FINISH
    )
    episode.steps, episode.attempts = [*steps, reply], [Attempt(index=0, truth=truth)]
    episode.messages += [*messages_of(steps), ending_message(reply, words)]
    return Retold(episode, ANSWER, episode.opening)


def spread(units: list[Unit], extra: list[Unit]) -> list[Unit]:
    """Join the extra units to evenly spaced others, or their system prompts would get them batched last."""
    units = [list(unit) for unit in units]
    for count, unit in enumerate(extra) if units else ():
        units[count * len(units) // len(extra)] += unit
    return units
