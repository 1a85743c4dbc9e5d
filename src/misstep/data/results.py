"""What the text of a tool message says came of a call."""

import json
import re
from contextlib import suppress
from typing import Any

from misstep.core.values import as_data, as_json, shorten
from misstep.data.log_messages import decoded
from misstep.types.episode import Observation
from misstep.types.messages import Status

ERROR_CHARS = 2_000
SCALAR = re.compile(r'null|true|false|-?(0|[1-9]\d{0,14})(\.\d{0,14}[1-9]|\.0)?|".*"')
"""This matches a JSON scalar, and a number only as JSON would write it, so `007` and `1.10` stay text."""
PYTHON = {"None": None, "True": True, "False": False}
ERROR = re.compile(
    r"\s*(<tool_use_error>|traceback \(most|(error|failed|exception)\b|[\w.]{1,80}(error|exception):)",
    re.IGNORECASE,
)
TIMEOUT = re.compile(r"time[d ]*out", re.IGNORECASE)
DOWN = re.compile(r"rate.?limit|too many requests|service unavailable|bad gateway", re.IGNORECASE)


def value_of(text: str) -> Any:
    if SCALAR.fullmatch(text):
        with suppress(ValueError):
            return as_data(json.loads(text))
    return PYTHON[text] if text in PYTHON else decoded(text) if text else None


def observation_of(value: Any, is_error: bool | None) -> Observation:
    """Read a result as an observation. OpenAI's format marks no errors, so they are told by their wording."""
    if not (_looks_like_error(value) if is_error is None else is_error):
        return Observation(result=value)
    error = value
    if isinstance(value, dict):
        error = value.get("error") or value.get("errors")
        error = error.get("message", error) if isinstance(error, dict) else error
        error = (error if error is not True else None) or value.get("message") or value
    text = shorten((error if isinstance(error, str) else as_json(error)).strip(), ERROR_CHARS) or "error"
    status = Status.TIMEOUT if TIMEOUT.search(text) else Status.DOWN if DOWN.search(text) else Status.ERROR
    return Observation(status=status, error=text)


def _looks_like_error(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str) and bool(ERROR.match(value))
    is_marked = any(value.get(key) for key in ("error", "errors", "isError", "is_error"))
    return (
        is_marked
        or value.get("status") == "error"
        or any(value.get(key) is False for key in ("success", "ok"))
    )
