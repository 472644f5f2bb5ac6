"""The settings that are stored with a buffer, and so hold for every handle."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
import numpy as np

from rollstore._base.errors import ConfigError
from rollstore._base.names import unknown
from rollstore._base.secrets import redact
from rollstore._records.fields import parse_field

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**62)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e12)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    capacity: Count | None = None
    max_bytes: Count | None = None
    max_groups: Count | None = None
    on_full: Literal["block", "evict", "error"] = "block"
    evict: Literal["oldest", "lowest_priority"] = "oldest"
    subscriptions: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] = ("default",)
    keep_consumed: bool = False
    fields: dict[str, str] = {}
    required_fields: tuple[str, ...] = ()
    lease_seconds: _Positive = 30.0
    max_deliveries: Count | None = None
    group_timeout: _Positive | None = None
    min_writers: Count = 1
    min_size: Count | None = None
    samples_per_insert: _Positive | None = None
    sample_tolerance: Annotated[float, msgspec.Meta(ge=0, le=1e18)] | None = None
    max_uses: Count | None = None

    @property
    def bounded(self) -> bool:
        return bool(self.capacity or self.max_bytes or self.max_groups)

    @property
    def shares_samples(self) -> bool:
        return bool(self.max_uses or self.samples_per_insert)

    @property
    def tolerance(self) -> float:
        """How many samples the readers may be ahead of or behind `samples_per_insert`."""
        if self.sample_tolerance is not None:
            return self.sample_tolerance
        return (self.samples_per_insert or math.inf) * max(1, (self.min_size or 1) / 10)

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """These settings with checked changes, where None means the default."""
        defaults = Settings()
        values = {name: getattr(defaults, name) if v is None else v for name, v in changes.items()}
        settings = msgspec.structs.replace(self, **values)
        settings._refuse_deadlocks()
        return settings

    def _refuse_deadlocks(self) -> None:
        ratio, uses = self.samples_per_insert, self.max_uses
        if self.min_size and self.capacity and self.min_size > self.capacity:
            raise ConfigError(
                f"min_size={self.min_size} is above capacity={self.capacity}, so sample would wait for ever"
            )
        if ratio and uses and ratio > uses:
            raise ConfigError(
                f"samples_per_insert={ratio:g} is above max_uses={uses}: records would leave before the "
                "readers could draw the samples that the writers wait for"
            )
        if ratio and self.bounded and self.on_full != "evict" and ratio < (uses or math.inf):
            raise ConfigError(
                f"samples_per_insert={ratio:g} with on_full={self.on_full!r} would deadlock: once the buffer "
                "is full, readers wait for writes and writers for room. Set on_full='evict', or set "
                "max_uses equal to samples_per_insert"
            )


STORED = {field.name: field.type for field in msgspec.structs.fields(Settings)}


def convert(name: str, value: Any, expected: Any) -> Any:
    """A setting's value as its type. Text is converted too, since environment variables are text."""
    if get_origin(expected) is Literal and value not in get_args(expected):
        raise ConfigError(unknown(name, value, get_args(expected)))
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
    for name in ("subscriptions", "required_fields"):
        if result.get(name):
            result[name] = tuple(sorted(set(result[name])))
    if result.get("fields"):
        result["fields"] = {name: _declaration(name, text) for name, text in result["fields"].items()}
    return result


def _declaration(name: str, text: str) -> str:
    try:
        return str(parse_field(text))
    except ConfigError as error:
        raise ConfigError(f"fields[{name!r}]: {error}") from None
