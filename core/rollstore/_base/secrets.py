"""Keeps passwords out of errors, logs and reprs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_SECRET_WORD = r"password|passwd|pwd|secret|token"
# Up to the last "@", since people leave "@" and "/" in passwords unescaped.
_IN_AUTHORITY = re.compile(r"(://[^:/\s]*:)(\S*)(?=@)")
_IN_QUERY = re.compile(rf"(\w*(?:{_SECRET_WORD})\w*=)([^&\s'\"]+)", re.IGNORECASE)
_SECRET_KEY = re.compile(_SECRET_WORD, re.IGNORECASE)


def redact(value: Any) -> Any:
    """A copy of a text, or of a mapping of options, with `***` for each password."""
    if isinstance(value, str):
        return _IN_QUERY.sub(r"\1***", _IN_AUTHORITY.sub(r"\1***", value))
    if isinstance(value, Mapping):
        return {key: "***" if _SECRET_KEY.search(str(key)) else redact(item) for key, item in value.items()}
    return value


def secrets_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        for match in (*_IN_AUTHORITY.finditer(value), *_IN_QUERY.finditer(value)):
            yield from filter(None, (match[2], unquote(match[2])))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from [str(item)] if item and _SECRET_KEY.search(str(key)) else secrets_in(item)


def scrub(text: str, secrets: list[str]) -> str:
    """Hide known passwords wherever a driver has put them in its message."""
    for secret in secrets:
        text = text.replace(secret, "***")
    return str(redact(text))
