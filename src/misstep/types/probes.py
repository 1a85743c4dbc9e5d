"""Telling from one greedy reply whether a server has applied an adapter."""

from difflib import SequenceMatcher

from pydantic import BaseModel

from misstep.types.episode import Prompt

BASE = "base model"
TOKENS = 32


class Probe(BaseModel):
    prompt: Prompt
    replies: dict[str, str]
    """These are the starts of the replies that each role's adapter, and the base model, give the prompt."""

    def speaker(self, reply: str, expected: str) -> str:
        """Return whose reply this is most like, since other kernels or a quantised base may reword it."""

        def likeness(name: str) -> tuple[float, bool]:
            return SequenceMatcher(None, reply.strip(), self.replies[name].strip()).ratio(), name == expected

        return max(self.replies, key=likeness)
