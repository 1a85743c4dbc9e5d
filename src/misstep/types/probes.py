"""Telling from one greedy reply whether a server has applied an adapter."""

from difflib import SequenceMatcher

from pydantic import BaseModel

from misstep.types.episode import Prompt

BASE = "base model"
TOKENS = 32


class Probe(BaseModel):
    prompt: Prompt
    replies: dict[str, str]
    """The start of what each role's adapter, and the bare base model, say to it."""

    def speaker(self, reply: str, expected: str) -> str:
        """Whose reply it is most like, since other kernels or a quantised base may word it differently."""

        def likeness(name: str) -> tuple[float, bool]:
            return SequenceMatcher(None, reply.strip(), self.replies[name].strip()).ratio(), name == expected

        return max(self.replies, key=likeness)
