"""Taking keys, and on request personal details, out of a conversation.

Equal values get equal stand-ins, so that one step can still be seen to use another's result.
"""

import re
from typing import Any

from misstep.data.secrets import is_secret_field, secrets_in
from misstep.types.tools import Tool

PERSONAL_FIELD = re.compile(
    r".*(?:(?:first|last|full|given|family|sur|customer|user)[_-]?name|address|street|phone(?:[_-]?number)?"
    r"|birth[_-]?(?:date|day)|date[_-]?of[_-]?birth|passport(?:[_-]?number)?|iban)|dob|ssn",
    re.IGNORECASE,
)
PERSONAL = {
    "email": re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+"),
    "card": re.compile(r"(?<![\w.-])[2-6]\d{3}(?:[ -]?\d){9,15}(?![\w-])"),
    "iban": re.compile(r"\b[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){3,7}(?: ?[A-Z0-9]{1,3})?\b"),
    "ssn": re.compile(r"(?<![\w-])\d{3}-\d\d-\d{4}(?![\w-])"),
    "phone": re.compile(
        r"(?<![\w-])(?:\+\d(?:[ ().-]{0,2}\d){7,14}|\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4})(?![\w-])"
    ),
    "ip": re.compile(r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\.?\w)"),
}
SHORTEST = 3
"""A shorter value is replaced in its field, but not looked for in other text."""
LONG = 16
"""A secret this long is replaced even inside a word."""
MOST_SOUGHT = 1000
MOST_WORDS = 100
SCHEMA_VALUES = ("default", "const", "example", "examples")


class Redactor:
    """A redactor serves one conversation. Show it all the data with `learn`, and then `clean` each part."""

    def __init__(self, personal: bool) -> None:
        self._personal = personal
        self._known: dict[str, str] = {}
        self._sought: re.Pattern[str] | None = None

    @property
    def count(self) -> int:
        return len(self._known)

    def learn(self, value: Any, name: str = "") -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                self.learn(item, _inner_name(key, name, value))
        elif isinstance(value, list):
            for before, item in zip([None, *value], value, strict=False):
                is_flag = isinstance(before, str) and before.startswith("--")
                self.learn(item, str(before) if is_flag and not str(item).startswith("-") else name)
            if 1 < len(value) < MOST_WORDS and all(isinstance(item, str) for item in value):
                self._learn_text(" ".join(value))  # It may be a command.
        elif kind := self._kind_of(name, value):
            self._stand_in(kind, str(value))
        elif isinstance(value, str):
            self._learn_text(value)

    def _learn_text(self, text: str) -> None:
        for secret in secrets_in(text):
            self._stand_in("secret", secret)

    def clean(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {
                self._clean_text(key): self.clean(item, _inner_name(key, name, value))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.clean(item, name) for item in value]
        if kind := self._kind_of(name, value):
            return self._stand_in(kind, str(value))
        return self._clean_text(value) if isinstance(value, str) else value

    def clean_tool(self, tool: Tool) -> Tool:
        changes = {"description": self.clean(tool.description), "parameters": self._schema(tool.parameters)}
        return tool.model_copy(update=changes)

    def _schema(self, schema: Any, argument: str = "") -> Any:
        """Redact only a schema's values and descriptions: an argument name like `password` is no secret."""
        if isinstance(schema, list):
            return [self._schema(item, argument) for item in schema]
        if not isinstance(schema, dict):
            return schema
        cleaned = {}
        for key, item in schema.items():
            if key == "properties" and isinstance(item, dict):
                cleaned[key] = {name: self._schema(subschema, name) for name, subschema in item.items()}
            elif key in SCHEMA_VALUES:
                self.learn(item, argument)
                cleaned[key] = self.clean(item, argument)
            elif key == "description":
                cleaned[key] = self.clean(item)
            else:
                cleaned[key] = self._schema(item, argument)
        return cleaned

    def _clean_text(self, text: str) -> str:
        for secret in sorted(set(secrets_in(text)), key=len, reverse=True):
            stand_in = self._stand_in("secret", secret)
            if len(secret) >= LONG or (len(self._known) > MOST_SOUGHT and len(secret) >= SHORTEST):
                text = text.replace(secret, stand_in)
        for kind, pattern in PERSONAL.items() if self._personal else ():
            text = pattern.sub(lambda match, kind=kind: self._detail(kind, match[0]), text)  # type: ignore[misc]
        if self._known and self._sought is None:
            longest_first = sorted(
                (t for t in list(self._known)[:MOST_SOUGHT] if len(t) >= SHORTEST), key=len
            )[::-1]
            self._sought = re.compile(
                rf"(?<![^\W_])(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})(?![^\W_])"
            )
        return self._sought.sub(lambda match: self._known[match[0]], text) if self._sought else text

    def _kind_of(self, name: str, value: Any) -> str:
        if not name or len(name) > 100 or value in (None, "") or isinstance(value, bool):
            return ""
        if is_secret_field(name, value):
            return "secret"
        if self._personal and PERSONAL_FIELD.fullmatch(name):
            return "email" if "@" in str(value) else "personal"
        return ""

    def _detail(self, kind: str, text: str) -> str:
        return text if kind == "card" and not _passes_luhn(text) else self._stand_in(kind, text)

    def _stand_in(self, kind: str, text: str) -> str:
        if text not in self._known:
            number = len(self._known) + 1
            self._known[text] = f"person{number}@example.com" if kind == "email" else f"[{kind}{number}]"
            self._sought = None if number <= MOST_SOUGHT else self._sought
        return self._known[text]


def _inner_name(key: str, outer: str, fields: dict[str, Any]) -> str:
    """Return the name that says what a field holds: its own, its pair's label, or `cookies`."""
    # Headers and variables are often listed as pairs.
    label = fields.get("name", fields.get("key")) if "value" in fields else None
    if key == "value" and isinstance(label, str):
        return outer if outer.lower() == "cookies" else label
    return outer if outer.lower() == "cookies" and label is None else key


def _passes_luhn(text: str) -> bool:
    digits = [int(digit) for digit in reversed(text) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
