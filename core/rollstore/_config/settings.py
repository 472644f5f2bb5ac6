"""Turns the values that users give for settings into the stored types."""

import enum
import re
from collections.abc import Mapping
from typing import Any, Literal, Union, get_args, get_origin

import msgspec
import numpy as np

from rollstore._base.errors import ConfigError
from rollstore._base.from_text import from_text
from rollstore._base.names import unknown
from rollstore._base.secrets import redact
from rollstore._config.variables import plain
from rollstore._format.settings import Settings
from rollstore._records.fields import parse_field

STORED = {field.name: field.type for field in msgspec.structs.fields(Settings)}


def convert(name: str, value: Any, expected: Any) -> Any:
    """A setting's value as its type. Text is converted too, since environment variables are text."""
    if isinstance(value, enum.Enum) and not isinstance(value, int):  # as in Hydra's structured configs
        value = value.value if isinstance(value.value, str) else value.name
    value = from_text(name, plain(value), expected)
    if value is None and type(None) in get_args(expected):
        return None
    for kind in (expected, *get_args(expected)) if get_origin(expected) in (Literal, Union) else ():
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise ConfigError(unknown(name, value, get_args(kind)))
    try:
        return msgspec.convert(
            value.item() if isinstance(value, np.generic) else value, expected, strict=False
        )
    except msgspec.ValidationError as error:
        reason = re.sub(r"`| \| null", "", str(error))
        raise ConfigError(f"{name} cannot be {redact(value)!r}: {reason[0].lower()}{reason[1:]}") from None


def checked(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings in the form in which they are stored and compared."""
    result: dict[str, Any] = {}
    for name, value in changes.items():
        if name not in STORED:
            raise ConfigError(unknown("stored setting", name, STORED))
        result[name] = None if value is None else convert(name, value, STORED[name])
        try:
            msgspec.msgpack.encode(result[name])
        except (UnicodeEncodeError, OverflowError) as error:
            raise ConfigError(f"{name} cannot be {value!r}: {error}") from None
    for name in ("subscriptions", "required_fields", "indexed"):
        if result.get(name):
            result[name] = tuple(sorted(set(result[name])))
    if result.get("wait_for"):
        result["wait_for"] = {
            name: tuple(sorted(set(names))) for name, names in result["wait_for"].items() if names
        }
    for name in {"_version", "_priority"}.intersection(result.get("indexed") or ()):
        raise ConfigError(f"indexed cannot hold {name!r}: where= takes it as the metadata, without any index")
    if result.get("fields"):
        result["fields"] = {name: _declaration(name, text) for name, text in result["fields"].items()}
    return result


def _declaration(name: str, text: str) -> str:
    try:
        return str(parse_field(text))
    except ConfigError as error:
        raise ConfigError(f"fields[{name!r}]: {error}") from None
