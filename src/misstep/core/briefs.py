"""Examples of each format, for a model that was never trained on it."""

from misstep.core.episode import Messages
from misstep.core.reflection import Cause

CRITIC_BRIEF = """
Given only a goal, list what it needs on one line, like this:
lend Dune; renew Emma
Given a log too, reply like this when all of it was done:
evidence: lend Dune: 2; renew Emma: 3
verdict: solved
next: finish
and like this when it was not:
evidence: lend Dune: 2; renew Emma: missing
verdict: failed
step: 3
cause: wrong_argument
next: replan
advice: renew Emma, undo renew Dune"""
CHOICES = (
    f"\nThe causes are {', '.join(Cause)}. The next moves are finish, retry, replan, escalate and give_up."
)
PLANNER_BRIEF = """
Write nothing but calls, one to a line, with literal arguments or references, like this:
1. find_member(name="Ana")
2. lend(member=$1.id, title="Dune")
Where a thought is asked for, put it first, on a line that starts with `thought:`.
Lines with `->` are calls that were already made. Write only what remains to be done."""


def briefed(role: str, prompt: Messages) -> Messages:
    system = prompt[0]["content"]
    brief = PLANNER_BRIEF if "\nTools:" in system else CRITIC_BRIEF + CHOICES
    return with_brief(prompt, brief) if role.endswith(("planner", "critic")) else prompt


def with_brief(prompt: Messages, brief: str) -> Messages:
    return [prompt[0] | {"content": prompt[0]["content"] + brief}, *prompt[1:]]
