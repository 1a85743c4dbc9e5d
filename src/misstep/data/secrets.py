"""Finding secrets in text: by their form, with Kingfisher's maintained rules, and by where they stand."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

NAME = (
    r"(?:api|access|account|app|private|secret|signing|encryption|master|license|subscription|client|auth)"
    r"[_-]?key"
    r"|secret|pass(?:word|wd|phrase)|(?<![a-z])(?:pwd|pin[_-]?code|cvv|cvc|otp)|authorization|credentials?"
    r"|session[_-]?key|(?:jsession|phpsess)id|connect\.sid|token"
)
HARMLESS = (
    r"(?:page|next|prev|continuation|cursor|sync|pagination|max|stop|pad|[be]os|unk|last|first)[_-]?token"
)
FIELD = re.compile(rf"(?!.*(?:{HARMLESS})$).*(?:{NAME}|cookies?)", re.IGNORECASE)
"""This matches the name of a field whose value is a secret."""
NOT_SECRET = re.compile(
    r"true|false|none|null|yes|no|required|optional|missing|invalid|incorrect|wrong|expired|changed|string|str"
    r"|granted|denied|approved|pending|failed|reset|not|the"
    r"|\*+|x+|\[secret\d+\]?|\$.*|<.*|\{.*|%\w+%|os\.environ.*",
    re.IGNORECASE,
)
QUOTE = r"""\\?["']"""
VALUE = r"""[^\s"'\\,;&<]"""
PLACES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""(?P<name>(?:{HARMLESS})|{NAME})(?:{QUOTE})?\s?(?::|=>?)\s?"""
        rf"""(?:{QUOTE}(?:(?:bearer|basic|token) )?"""
        rf"""(?P<quoted>[^"'\\\n]{{4,500}}){QUOTE}|(?:(?:bearer|basic|token) )?(?P<secret>{VALUE}{{4,}}))""",
        rf"(?:pass(?:word|phrase)|api key|secret|token) is (?=\S{{0,40}}\d)(?P<secret>{VALUE}{{4,}})",
        rf"--[\w-]{{0,20}}(?:{NAME})[ =](?:{QUOTE})?(?P<secret>(?!-){VALUE}{{4,}})",
        rf"<(?:\w{{1,20}}:)?\w{{0,20}}(?:{NAME})>(?P<secret>[^<\n]{{4,500}})<",
        r"\bbearer (?P<secret>[\w.~+/=-]{16,})",
        r"""://[^\s/:@"']{0,100}:(?P<secret>[^\s/"']{1,200})@""",
        r"[?&](?:sig|signature|x-(?:amz|goog)-(?:signature|credential)|key(?==[^\s&]{20}))="
        r"""(?P<secret>[^\s&"'\\]{8,})""",
        rf"(?:\s-u|\s--user)[ =](?:{QUOTE})?[\w.@+-]{{1,100}}:(?!\d+\b)(?P<secret>{VALUE}{{3,}})",
        rf"(?:\b(?:mysql\w*|mariadb) [^\n]{{0,200}}?(?-i:-p)|\b(?:sshpass|docker login) [^\n]{{0,200}}?-p ?"
        rf"|\bredis-cli [^\n]{{0,200}}?-a |\bidentified by )(?:{QUOTE})?(?P<secret>{VALUE}{{4,}})",
        r"(?P<secret>-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----[\w+/=\s\\:,]*"
        r"(?:-----END [A-Z ]{0,40}-----)?)",
        # The maintained rules want a provider's exact length, which a proxy's or a cut key does not have.
        r"\b(?P<secret>(?-i:[sr]k[-_](?=[\w-]{0,200}\d)[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_\w{20,}"
        r"|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|hf_[A-Za-z0-9]{30,}|AIza[\w-]{35}"
        r"|eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]{8,}))",
    )
]
COOKIES = re.compile(
    rf"""cookie(?:{QUOTE})?\s?[:= ]\s?(?:{QUOTE})?([\w.-]{{1,100}}=[^\n"'\\]*)""", re.IGNORECASE
)
COOKIE_VALUE = re.compile(
    r"(?<![\w-])(?!(?:path|domain|expires|max-age|samesite)=)[\w.-]+=([^;\s]{8,})", re.IGNORECASE
)
MARKS = re.compile(
    "key|secret|pass|pwd|token|auth|credential|bearer|://|cookie"
    "|sessid|\\.sid| -|--|identified|pin.?code|cv[vc]|otp|sig(nature)?="
    "|k[-_]|kia|asia|gh[pousr]_|github_|glpat|xox|hf_|aiza|eyj"
)
"""A text with none of these is not searched by place, which saves most of an import's time."""
SHORTEST_BY_FORM = 16
REMEMBERED_CHARS = 20_000


def secrets_in(text: str) -> tuple[str, ...]:
    return _remembered(text) if len(text) <= REMEMBERED_CHARS else tuple(_found(text))


def is_secret_field(name: str, value: Any) -> bool:
    """Return whether a field's name says that its value is secret. `token: USDC` names a coin."""
    if not FIELD.fullmatch(name) or NOT_SECRET.fullmatch(str(value)):
        return False
    return not name.lower().endswith(("token", "cookie", "cookies")) or _is_random(str(value))


@lru_cache(maxsize=1024)
def _remembered(text: str) -> tuple[str, ...]:
    """Every conversation in a log repeats its system prompt and its tools' descriptions."""
    return tuple(_found(text))


def _found(text: str) -> Iterator[str]:
    if MARKS.search(text.lower()):
        for match in (match for place in PLACES for match in place.finditer(text)):
            groups = match.groupdict()
            secret = groups.get("quoted") or match["secret"].rstrip(".)}]")
            if secret and is_secret_field(groups.get("name") or "secret", secret):
                yield secret
        yield from (value for line in COOKIES.findall(text) for value in COOKIE_VALUE.findall(line))
    if len(text) >= SHORTEST_BY_FORM:
        yield from (
            finding.secret for finding in _scanner().scan(text.encode(errors="replace")) if finding.visible
        )


def _is_random(text: str) -> bool:
    return len(text) >= 20 or (len(text) >= 6 and not text.replace(" ", "").isalpha())


@cache
def _scanner() -> Any:
    """Return a scanner that never uses the network. Its rules compile once, and are cached on disk."""
    from kingfisher_sdk import Scanner

    return Scanner(base64=False)
