"""Keeps passwords out of errors, logs and reprs, also where the URL around them is mistyped."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

_SECRET_WORD = r"password|passwd|pwd|secret|token"
_SECRET_KEY = re.compile(_SECRET_WORD, re.IGNORECASE)

# In each pattern, group 1 is what comes before the password and group 2 is the password.
_IN_A_URL = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        # user:password@, up to the last "@", since people leave any character unescaped.
        r"(://[^:/]*:)(.*)(?=@)",
        # The same without "://", or with a part of it.
        r"^(\s*(?:[\w+.-]*[:;]?[/\\]{1,3})?[^:/\\]*:)(?!/)(.*)(?=@)",
        # Redis and a server have no need of a user, so people leave out the colon too.
        r"^(\s*(?:rediss?(?:\+sentinel|\+cluster)?|rollstore)://)([^:]*)(?=@)",
        # Without the "@", the password stands where a port, or the placeholder for one, should.
        r"^(\s*[\w+.-]+://[^:/@\[]*:)(?!(?:\d*|[$<{]*port[>}]?)(?:[/?,#]|\s*$))([^@]*)$",
        # A parameter, up to the next one.
        rf"((?:{_SECRET_WORD})\w*\s*=)(.+?)(?=&\w+=|$)",
    )
]
# A driver's message has other words around its URLs.
_IN_A_MESSAGE = [
    re.compile(r"(://[^:/\s]*:)(\S*)(?=@)"),
    re.compile(rf"((?:{_SECRET_WORD})\w*=)([^&\s'\"]+)", re.IGNORECASE),
]
_STARTS_AS_A_URL = re.compile(r"\s*[\w+.;/\\@-]*(:\S|=|//|\?)")
_SHORTEST_PIECE = 4


def _hidden(text: str, patterns: list[re.Pattern[str]]) -> str:
    """All patterns look at the whole text, since hiding one match could cut another in two."""
    spans = sorted(match.span(2) for pattern in patterns for match in pattern.finditer(text))
    shown, position = [], 0
    for start, end in spans:
        if start > position:
            shown += [text[position:start], "***"]
        position = max(position, end)
    return "".join([*shown, text[position:]])


def is_secret(key: Any) -> bool:
    return bool(_SECRET_KEY.search(str(key)))


def redact(value: Any) -> Any:
    """A copy of a text, or of a mapping of options, with `***` for each password."""
    if isinstance(value, str):
        return _hidden(value, _IN_A_URL if _STARTS_AS_A_URL.match(value) else _IN_A_MESSAGE)
    if isinstance(value, Mapping):
        return {key: "***" if is_secret(key) else redact(item) for key, item in value.items()}
    return type(value)(map(redact, value)) if type(value) in (list, tuple) else value


def _passwords_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (match[2] for pattern in _IN_A_URL for match in pattern.finditer(value))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from [str(item)] if item and is_secret(key) else _passwords_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _passwords_in(item)


def secrets_in(*values: Any) -> list[str]:
    """The passwords in each form that a driver may quote, longest first.

    A driver that misreads a URL takes a piece of the password for the host, the port or the database.
    """
    found = set()
    for password in _passwords_in(values):
        found |= {password, unquote(password), quote(password, safe=""), repr(password)[1:-1]}
        pieces = re.split(r"""[@/:?#&=,;\s'"\[\]\\]""", unquote(password))
        found |= {piece for piece in pieces if len(piece) >= _SHORTEST_PIECE}
    return sorted(found - {""}, key=len, reverse=True)


def scrub(text: str, secrets: list[str]) -> str:
    """Hide known passwords wherever a driver has put them in its message."""
    for secret in secrets:
        text = re.sub(re.escape(secret), "***", text, flags=re.IGNORECASE)
    return _hidden(text, _IN_A_MESSAGE)
