"""The settings that are stored with a buffer, and so hold for every handle."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from rollstore._base.errors import ConfigError
from rollstore._base.names import unknown
from rollstore._records.frames import Framing

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**62)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e12)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A setting at its default is not stored, so a new one does not disturb an older release until it is
    set. For the same reason, a default can never change."""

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
    # Format 2.
    wait_for: dict[str, tuple[str, ...]] = {}
    indexed: tuple[str, ...] = ()
    min_group_size: Count | None = None
    frames: dict[str, Annotated[int, msgspec.Meta(ge=-64, lt=64)] | None] = {}
    compress: Literal["lz4", "zstd"] | None = None
    max_lease_seconds: _Positive | None = None

    @property
    def framing(self) -> Framing | None:
        """None where values are kept as they come."""
        return Framing(self.frames, self.compress) if self.frames or self.compress else None

    @property
    def unknown_subscriptions(self) -> set[str]:
        """Those that `wait_for` names, but that the buffer does not have."""
        return self.wait_for.keys() - set(self.subscriptions)

    @property
    def noted_fields(self) -> tuple[str, ...]:
        """The fields on which writes and updates must put notes in the log."""
        if not self.wait_for:
            return self.indexed
        return tuple(sorted({*self.indexed, *(name for names in self.wait_for.values() for name in names)}))

    @property
    def bounded(self) -> bool:
        """Whether the buffer can be full."""
        return bool(self.capacity or self.max_bytes or self.max_groups)

    @property
    def shares_samples(self) -> bool:
        """Whether samples are logged, because a setting counts them across handles."""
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
        _refuse_deadlocks(settings)
        return settings


def _refuse_deadlocks(settings: Settings) -> None:
    for name in settings.unknown_subscriptions:
        raise ConfigError(f"wait_for: {unknown('subscription', name, settings.subscriptions)}")
    ratio, uses = settings.samples_per_insert, settings.max_uses
    if settings.min_size and settings.capacity and settings.min_size > settings.capacity:
        raise ConfigError(
            f"min_size={settings.min_size} is above capacity={settings.capacity}, so sample would wait "
            "for ever"
        )
    if ratio and uses and ratio > uses:
        raise ConfigError(
            f"samples_per_insert={ratio:g} is above max_uses={uses}: records would leave before the "
            "readers could draw the samples that the writers wait for"
        )
    if ratio and settings.bounded and settings.on_full != "evict" and ratio < (uses or math.inf):
        raise ConfigError(
            f"samples_per_insert={ratio:g} with on_full={settings.on_full!r} would deadlock: once the buffer "
            "is full, readers wait for writes and writers for room. Set on_full='evict', or set "
            "max_uses equal to samples_per_insert"
        )
