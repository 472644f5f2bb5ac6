"""The entries that format 2 adds. Appending one upgrades the buffer."""

from typing import Annotated

import msgspec
import numpy as np

from rollstore._format.entries import (
    MOST_RECORD_BYTES,
    Ack,
    ChunkLength,
    Claim,
    Entry,
    GiveBack,
    Natural,
    Write,
    is_int64,
    require,
)
from rollstore._format.notes import Notes
from rollstore._format.settings import Count

# Flags for a step that does not simply follow the last one that was written under its episode's key.
STARTS_EPISODE, FOLLOWS_GAP = 1, 2


class _Entry2(Entry):
    def needs_format(self) -> int:
        return 2


class FieldChunks(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """One top-level field of an entry's records, in chunks of its own. A buffer in memory has no chunks."""

    name: str
    sizes: np.ndarray  # the field's bytes in each record, or in all
    chunks: list[ChunkLength] = []

    def check(self, count: int) -> None:
        """Raise ValueError unless it suits this many records."""
        _check_sizes(self.sizes, count)
        require(not self.chunks or sum(self.chunks) == count, "counts")


def _check_sizes(sizes: np.ndarray, count: int) -> None:
    require(is_int64(sizes) and len(sizes) in (1, count), "sizes")
    require(((sizes >= 0) & (sizes < MOST_RECORD_BYTES)).all(), "sizes")


def _check_all(count: int, *parts: Notes | FieldChunks) -> None:
    for part in parts:
        part.check(count)


def _check_ids(ids: np.ndarray) -> None:
    require(is_int64(ids) and len(np.unique(ids)) == len(ids), "ids")


class ExtendedWrite(Write, tag=18):
    """A write that says more than format 1 can. The chunks of its heavy fields follow its own."""

    episode_breaks: list[Annotated[int, msgspec.Meta(ge=0, le=STARTS_EPISODE | FOLLOWS_GAP)]] | None = None
    notes: dict[str, Notes] = msgspec.field(default_factory=dict)
    heavy: list[FieldChunks] = msgspec.field(default_factory=list)
    attempts: list[Natural] | None = None
    reservation: int | None = None  # the sequence of the Reserve whose room it uses
    discarded: np.ndarray | None = None  # the records that a rewind has ruled out while the write was parked

    def needs_format(self) -> int:
        return 2

    def chunk_count(self) -> int:
        return len(self.chunks) + sum(len(field.chunks) for field in self.heavy)

    def check(self) -> None:
        super().check()
        require(self.episode_breaks is None or len(self.episode_breaks) == self.count, "lengths")
        require(self.attempts is None or len(self.attempts) == self.count, "lengths")
        discarded = self.discarded
        require(discarded is None or (discarded.dtype == bool and len(discarded) == self.count), "arrays")
        require(all(field.chunks for field in self.heavy), "chunks")
        require(len({field.name for field in self.heavy}) == len(self.heavy), "fields")
        _check_all(self.count, *self.notes.values(), *self.heavy)


def extended(entry: Write) -> ExtendedWrite:
    """A copy of a write that can say more."""
    return ExtendedWrite(*msgspec.structs.astuple(entry))


class Repack(_Entry2, tag=19):
    """The entry's chunks hold copies of records, or of one field of them, whose old chunks are mostly
    waste.
    """

    ids: np.ndarray
    chunks: list[ChunkLength]
    field: str | None = None
    sources: np.ndarray | None = None  # with a field, the part that each value was copied from

    def chunk_count(self) -> int:
        return len(self.chunks)

    def check(self) -> None:
        _check_ids(self.ids)
        require(sum(self.chunks) == len(self.ids), "counts")
        require(
            self.field is None or (self.sources is not None and len(self.sources) == len(self.ids)), "parts"
        )


class Update(_Entry2, tag=20):
    """Add or replace top-level fields, and perhaps settle a lease in the same step."""

    ids: np.ndarray
    fields: list[FieldChunks]
    old_sizes: list[np.ndarray]  # for each field, its bytes in each record as the updater found it
    notes: dict[str, Notes]
    settles: Ack | GiveBack | None = None
    versions: np.ndarray | None = None  # of what made the values, or -1; a record keeps its oldest

    def chunk_count(self) -> int:
        return sum(len(field.chunks) for field in self.fields)

    def check(self) -> None:
        _check_ids(self.ids)
        require(
            len({field.name for field in self.fields}) == len(self.fields) == len(self.old_sizes), "fields"
        )
        _check_all(len(self.ids), *self.notes.values(), *self.fields)
        require(
            self.versions is None or (is_int64(self.versions) and len(self.versions) == len(self.ids)),
            "versions",
        )
        for sizes in self.old_sizes:
            _check_sizes(sizes, len(self.ids))


class Describe(_Entry2, tag=21):
    """Notes on records that were stored before the settings asked for them. Void unless at `revision`."""

    revision: int
    ids: np.ndarray
    notes: dict[str, Notes]
    last: bool

    def check(self) -> None:
        _check_ids(self.ids)
        _check_all(len(self.ids), *self.notes.values())


class GiveUpWaiting(_Entry2, tag=22):
    """Set aside the records that wait in vain. Void unless the buffer's `progress` is still this."""

    progress: int


class Skip(_Entry2, tag=23):
    """Acknowledge these stale records unseen."""

    subscription: str
    ids: np.ndarray

    def check(self) -> None:
        _check_ids(self.ids)


class Mark(_Entry2, tag=24):
    """Remember what the subscription has acknowledged."""

    subscription: str
    name: str


class Unmark(_Entry2, tag=25):
    """Forget a mark."""

    name: str


class Rewind(_Entry2, tag=26):
    """Void the subscription's leases and, with a name, go back to that mark."""

    subscription: str
    name: str | None
    max_version: int | None


class ExtendedClaim(Claim, tag=27):
    """A claim that goes by indexed fields: their lengths fit `budget`, and its groups differ in `varied`."""

    budget: dict[str, Annotated[float, msgspec.Meta(gt=0)]] = msgspec.field(default_factory=dict)
    varied: str | None = None

    def needs_format(self) -> int:
        return 2

    def check(self) -> None:
        super().check()
        require(self.varied is None or self.unit == "groups", "units")


class Reserve(_Entry2, tag=28):
    """Hold room for this many records, if there is that much now."""

    count: Count


class Revoke(_Entry2, tag=29):
    """End a lease that has been held for `max_lease_seconds`, as a failed delivery."""

    handle: int
    lease: int
