"""What a log says of a conversation beside its messages: whose it is, where it began, and how it went."""

from misstep.data.literals import decoded
from misstep.data.logs.format import Fields, fields_of, first

LABELS = ("success", "reward")
SESSION_KEYS = ("session_id", "conversation_id", "thread_id", "chat_id", "session")
WORDS = dict.fromkeys(("true", "yes", "pass", "passed", "success"), 1.0)
WORDS |= dict.fromkeys(("false", "no", "fail", "failed", "failure"), 0.0)


def session_of(record: Fields, *or_else: str) -> str:
    session = first(fields_of(record.get("metadata")) | record, *SESSION_KEYS, *or_else)
    return str(session) if isinstance(session, str | int) else ""


def setup_of(record: Fields) -> Fields:
    """Return the arguments for the environment's `reset`. Some APIs allow only text in `metadata`."""
    setup = decoded((fields_of(record.get("metadata")) | record).get("setup"))
    return setup if isinstance(setup, dict) else {}


def score_of(record: Fields) -> float | None:
    """Return `success` or `reward` from 0 to 1, or None with neither. Raise ValueError for any other."""
    label = first(fields_of(record.get("metadata")) | record, *LABELS)
    if label in (None, ""):
        return None
    text = str(label).strip().lower()
    if not (score := WORDS[text] if text in WORDS else float(text)) <= 1:  # Its scale is not known.
        raise ValueError
    return max(0.0, score)
