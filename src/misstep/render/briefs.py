"""Examples of each format, for a model that was never trained on it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from misstep.types.episode import PLANNER, ROLES, Prompt, Turn
from misstep.types.protocols import Policy, Request
from misstep.types.reflection import Cause

BRIEFED_TOKENS = 192
PLAN_LINE = re.compile(r"\s*((\d+[.)]\s*)?[\w.-]+\(|\.\.\.\s*$|thought:)", re.IGNORECASE)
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
To read results before you write the rest, end with a line that is only `...`.
Where a thought is asked for, put it first, on a line that starts with `thought:`.
Lines with `->` are calls that were already made. Write only what remains to be done."""


def briefed(role: str, prompt: Prompt) -> Prompt:
    """Add an example of the role's format to a plain prompt, if the role has one."""
    brief = PLANNER_BRIEF if asks_for_plan(role, prompt) else CRITIC_BRIEF + CHOICES
    return with_brief(prompt, brief) if role.endswith(ROLES) else prompt


def asks_for_plan(role: str, prompt: Prompt) -> bool:
    """A planner that is asked for a checklist is shown no tools, and writes as the critic does."""
    return role.endswith(PLANNER) and "\nTools:" in prompt[0]["content"]


def plan_in(text: str) -> str:
    """Drop the sentences that a hosted model puts before and after its plan."""
    lines = text.split("\n")
    places = [place for place, line in enumerate(lines) if PLAN_LINE.match(line)]
    return "\n".join(lines[places[0] : places[-1] + 1]) if places else text


def with_brief(prompt: Prompt, brief: str) -> Prompt:
    return [prompt[0] | {"content": prompt[0]["content"] + brief}, *prompt[1:]]


@dataclass(frozen=True)
class Briefed:
    """This policy shows a model that was never trained what to write, and gives it room to finish."""

    policy: Policy
    role: str

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        return await self.policy.complete(
            [
                replace(r, prompt=briefed(self.role, r.prompt), max_tokens=max(r.max_tokens, BRIEFED_TOKENS))
                for r in requests
            ]
        )

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        return self.policy.fits(briefed(self.role, prompt), max(max_tokens, BRIEFED_TOKENS))

    def length(self, prompt: Prompt) -> int:
        return self.policy.length(briefed(self.role, prompt))
