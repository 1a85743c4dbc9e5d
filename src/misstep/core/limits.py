"""How large users' input may be. Each limit is far above real use, and is there to refuse quickly."""

from typing import Any

LINE_CHARS = 16_000_000
DEPTH = 32
VALUES = 2_000_000
"""This caps the values in one task or conversation. A few lines of YAML aliases can stand for billions."""
TOOLS = 5_000
TOO_LONG = f"longer than {LINE_CHARS:,} characters"
TOO_DEEP = f"nested more than {DEPTH} deep"


def check_size(value: Any) -> None:
    """Raise ValueError if the value is too large or too deep, with a message that follows "it is"."""
    level, count = [value], 0
    for _ in range(DEPTH + 1):
        holders = [node for node in level if isinstance(node, dict | list)]
        if not holders:
            return
        if (count := count + sum(map(len, holders))) > VALUES:
            raise ValueError(f"made of more than {VALUES:,} values")
        level = [item for node in holders for item in (node.values() if isinstance(node, dict) else node)]
    raise ValueError(TOO_DEEP)
