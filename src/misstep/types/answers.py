"""Between a reply in words and the answer that it gives."""

import json
import re
from contextlib import suppress
from typing import Any

from misstep.core.values import as_data, as_json
from misstep.types.task import Cannot, Prose

DONE = "Done."
"""This reply is taught for a solution which has no answer and no logged words."""
REFUSAL = "I cannot do that"
ASKS = re.compile(
    r"\?(?!\w)|\bplease (?:provide|specify|tell|give|confirm|clarify|let me know wh)", re.IGNORECASE
)
COURTESY = re.compile(r"\banything (?:else|more)\b[^.!?]*\?", re.IGNORECASE)
DECLINES = re.compile(
    r"(?:(?:I'm|I am) sorry|sorry|unfortunately|I apologi[sz]e)?[,. ]*(?:but )?"
    r"(?:I cannot|I can't|I(?: am|'m) (?:unable|not able)|I (?:do not|don't) have the ability)\b"
    r"(?! (?:to )?(?:find|see))",
    re.IGNORECASE,
)


def words_for(answer: Any) -> str:
    """Write the reply from which `answer_from` reads this answer back."""
    if isinstance(answer, Cannot):
        return f"{REFUSAL}: {answer}" if answer else f"{REFUSAL}."
    if answer is None:
        return DONE
    return answer if isinstance(answer, str) and isinstance(answer_from(answer), Prose) else as_json(answer)


def answer_from(words: str) -> Any:
    """Read a reply as a JSON value if it is nothing else, as a refusal if it opens with one, or as prose."""
    words = words.strip()
    with suppress(ValueError, RecursionError):
        return as_data(json.loads(words))
    if taught := re.fullmatch(rf"{REFUSAL}(?:\.|: (.*))", words, re.DOTALL):
        return Cannot(taught[1] or "")
    if DECLINES.match(words.replace("\u2019", "'")) and not is_question(words):
        return Cannot(words)
    return Prose(words)


def is_question(answer: Any) -> bool:
    """Return whether a reply asks the user for something, other than whether there is more to do."""
    return (
        isinstance(answer, str)
        and not isinstance(answer, Cannot)
        and bool(ASKS.search(COURTESY.sub("", answer)))
    )
