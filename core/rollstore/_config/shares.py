"""How the settings and the name of a sharded buffer map to those of its shards."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from rollstore._base.errors import ConfigError

DIVIDED = ("capacity", "max_bytes", "max_groups", "min_size")
_SHARD_NAME = re.compile(r"(.*) \[shard \d+ of (\d+)\]", re.DOTALL)


def share_of(settings: Mapping[str, Any], shards: int) -> dict[str, Any]:
    """Stored settings for each shard. Shares are rounded down, so that the bounds hold for the whole."""
    shares = dict(settings)
    if shards == 1:
        return shares
    if settings.get("samples_per_insert"):
        raise ConfigError(
            f"samples_per_insert cannot hold with shards={shards}, since it needs one count of all samples: "
            "leave one of the two out"
        )
    for name in filter(settings.get, DIVIDED):
        shares[name] = settings[name] // shards or None
        if shares[name] is None and name != "min_size":
            raise ConfigError(f"{name}={settings[name]} cannot be divided among shards={shards}")
    return shares


def whole_of(settings: Mapping[str, Any], shards: int) -> dict[str, Any]:
    return {name: value * shards if name in DIVIDED and value else value for name, value in settings.items()}


def stored_name(name: str, shard: int, shards: int) -> str:
    return name if shards == 1 else f"{name} [shard {shard + 1} of {shards}]"


def buffer_name(stored: str) -> str:
    """The reverse of `stored_name`, for a shard."""
    match = _SHARD_NAME.fullmatch(stored)
    return match[1] if match else stored


def refuse_other_division(name: str, shards: int, stored_names: Iterable[str]) -> None:
    """Or else a buffer that is reopened with another number of shards would look empty."""
    for stored in stored_names:
        match = _SHARD_NAME.fullmatch(stored)
        base, count = (match[1], int(match[2])) if match else (stored, 1)
        if base == name and count != shards:
            raise ConfigError(f"{name!r} is stored with shards={count}, but opened with shards={shards}")
