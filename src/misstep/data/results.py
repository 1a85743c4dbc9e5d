"""The one rule for whether a call failed: for your own tools, an MCP server's, a client's and a log's.

A mark decides, if there is one. Words that only sound like a failure never let a side effect run again.
"""

import json
import re
from contextlib import suppress
from typing import Any

from misstep.core.errors import describe
from misstep.core.values import as_data, as_json, shorten
from misstep.data.literals import decoded, printed
from misstep.types.episode import Observation
from misstep.types.messages import Status

ERROR_CHARS = 2_000
SCALAR = re.compile(r'null|true|false|-?(0|[1-9]\d{0,14})(\.\d{0,14}[1-9]|\.0)?|".*"')
"""This matches a JSON scalar, and a number only as JSON would write it, so `007` and `1.10` stay text."""
PYTHON = {"None": None, "True": True, "False": False}
MARKED = re.compile(
    r"\s*(<tool_use_error>|traceback \(most recent|an error occurred while (running the tool|parsing tool)"
    r"|error (executing|invoking|calling) tool\b|mcp error -?\d|tool '[^']{1,80}' timed out after"
    r"|[\w.]{0,80}(error|exception):(?!\s*(none|null|false|0|n/a)\s*([.,;\n]|$)))",
    re.IGNORECASE,
)
"""These are the ways in which Python and the agent frameworks write an exception."""
PLEA = re.compile(r"\n ?(Fix the errors and try again|Please fix (your mistakes|the error and try again))\.$")
"""PydanticAI and LangChain end an error with these words, which do not mean that it will pass."""
SOUNDS_FAILED = re.compile(
    r"\s*((failed|unable) to\b|could ?n[o']t\b|failed\s*([:.!]|$)"
    r"|(error|exception)(\s*([.!]|$)|\s+(\d{3}|\(|while|when|in|during|from|occurred|\w+ing)\b))",
    re.IGNORECASE,
)
FAILED_STATUSES = ("error", "failed", "failure", "fail")
REPORT_KEYS = {"error", "errors", "status", "message", "msg", "detail", "details", "reason", "code", "type"}
REPORT_KEYS |= {
    "error_code",
    "error_type",
    "error_message",
    "status_code",
    "hint",
    "request_id",
    "retry_after",
}
"""An object that has only these keys is about the call. With others, it may be about what the call found."""
CUT_OFF = re.compile(
    r"timed[ -]?out|time-?out(error|exception|\s*($|[.:]|after))|bad gateway|connection (reset|aborted)"
    r"|disconnected",
    re.IGNORECASE,
)
"""After these, nobody knows whether the call took effect."""
REFUSED = re.compile(r"rate.?limit|too many requests|service unavailable|connection refused", re.IGNORECASE)
PASSING = re.compile(
    r"temporar|transient|try again|retry|overloaded|\bbusy\b|\b(429|50[0234])\b", re.IGNORECASE
)
OUTAGE_NAMES = re.compile(r"Connect|Timeout|RateLimit|Unavailable|InternalServer")


def value_of(text: str) -> Any:
    """Read a tool message's text, which may be JSON or Python's repr."""
    if SCALAR.fullmatch(text):
        with suppress(ValueError):
            return as_data(json.loads(text))
    if text in PYTHON or not text:
        return PYTHON.get(text)
    value = decoded(text)
    value = printed(text) if value is text else value
    parts = value if isinstance(value, list) else [value]
    if parts and all(map(_is_text_part, parts)):  # An MCP result, which a framework passed on whole.
        return value_of("\n".join(part["text"] for part in parts))
    return value


def _is_text_part(value: Any) -> bool:
    is_typed = isinstance(value, dict) and value.get("type") == "text" and isinstance(value.get("text"), str)
    return is_typed and value.keys() <= {"type", "text", "annotations", "meta", "_meta"}


def observation_of(value: Any, is_error: bool | None = None) -> Observation:
    """Read a result. `is_error` is the mark that came beside it, if any did."""
    is_error = _marked(value) if is_error is None else is_error
    if is_error:
        return _failure(_error_in(value))
    if is_error is None and _sounds_failed(value):
        return Observation(status=Status.UNKNOWN, error=_error_in(value), result=value)
    return Observation(result=value)


def observation_of_raised(error: Exception) -> Observation:
    # A KeyError's text is only the key, which tells the agent nothing.
    text = describe(error) if isinstance(error, KeyError) or not str(error) else str(error)
    failure = _failure(as_data(shorten(text, ERROR_CHARS)))
    was_sent = isinstance(error, ConnectionResetError | ConnectionAbortedError | BrokenPipeError)
    if was_sent or any("Timeout" in kind.__name__ for kind in type(error).__mro__):
        failure.status = Status.TIMEOUT
    elif failure.status is Status.ERROR and isinstance(error, ConnectionError):
        failure.status = Status.DOWN
    return failure


def may_pass(failure: Observation) -> bool:
    """Return whether a failure reads as one that a second try may not meet."""
    return failure.status in (Status.TIMEOUT, Status.DOWN) or any(
        p.search(failure.error) for p in (REFUSED, PASSING)
    )


def is_outage(error: BaseException | None) -> bool:
    """Return whether an exception says that a service was out of reach. Each client has its own classes."""
    return any(OUTAGE_NAMES.search(kind.__name__) for kind in type(error).__mro__)


def _marked(value: Any) -> bool | None:
    if isinstance(value, str):
        return True if MARKED.match(value) or PLEA.search(value) else None
    if not isinstance(value, dict):
        return None
    for key, failed in (("is_error", True), ("isError", True), ("success", False), ("ok", False)):
        if isinstance(value.get(key), bool):
            return value[key] is failed
    is_report = all(key in REPORT_KEYS or item in (None, "", [], {}) for key, item in value.items())
    return True if is_report and _sounds_failed(value) else None


def _sounds_failed(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str) and bool(SOUNDS_FAILED.match(value))
    errors = [value.get("error"), value.get("errors")]
    has_error = any(error and type(error) not in (int, float) for error in errors)  # A number is a count.
    return has_error or str(value.get("status")).lower() in FAILED_STATUSES


def _error_in(value: Any) -> str:
    error = value
    if isinstance(value, dict):
        error = value.get("error") or value.get("errors")
        error = error.get("message", error) if isinstance(error, dict) else error
        error = (error if error is not True else None) or value.get("message") or value
    return (
        shorten((PLEA.sub("", error) if isinstance(error, str) else as_json(error)).strip(), ERROR_CHARS)
        or "error"
    )


def _failure(text: str) -> Observation:
    status = Status.TIMEOUT if CUT_OFF.search(text) else Status.DOWN if REFUSED.search(text) else Status.ERROR
    return Observation(status=status, error=text)
