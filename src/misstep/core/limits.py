"""How large users' input may be. Each limit is far above real use, and is there to refuse quickly."""

import re
from typing import Any

LINE_CHARS = 16_000_000
DEPTH = 32
VALUES = 2_000_000
"""This caps the values in one task or conversation. A few lines of YAML aliases can stand for billions."""
TOOLS = 5_000
MESSAGES = 20_000
TURNS = 200
"""This caps a task's follow-ups. Each turn starts afresh, and makes the earlier ones' calls again."""
TOO_LONG = f"longer than {LINE_CHARS:,} characters"
TOO_MANY = f"made of more than {VALUES:,} values"
TOO_DEEP = f"nested more than {DEPTH} deep"
STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)


def check_json(text: str) -> None:
    """Raise ValueError as `check_size` would, without parsing: a value takes many times its text's memory."""
    if len(text) > VALUES and _separators(text) > VALUES and _separators(STRING.sub("", text)) > VALUES:
        raise ValueError(TOO_MANY)


def _separators(text: str) -> int:
    return sum(map(text.count, ",[{"))


def check_size(value: Any) -> None:
    """Raise ValueError if the value is too large or too deep, with a message that follows "it is"."""
    level, count = [value], 0
    for _ in range(DEPTH + 1):
        holders = [node for node in level if isinstance(node, dict | list)]
        if not holders:
            return
        if (count := count + sum(map(len, holders))) > VALUES:
            raise ValueError(TOO_MANY)
        level = [item for node in holders for item in (node.values() if isinstance(node, dict) else node)]
    raise ValueError(TOO_DEEP)
