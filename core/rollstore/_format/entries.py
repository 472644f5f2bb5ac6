"""The entries of format 1. Their tags, fields and order of fields are the stored format.

The entries of a released format never change. New ones go in `entries_2`, under new tags.
"""

from typing import Annotated, Any, Literal, cast

import msgspec
import numpy as np

from rollstore._format.codec import MOST_RECORDS
from rollstore._format.settings import Settings
from rollstore._records.dtypes import dtype_name, named_dtype

Key = int | str
UnitName = Literal["records", "groups", "episodes"]
MOST_IDS = 2**62
MOST_RECORD_BYTES = 2**42  # so that the sizes of a buffer add up within 64 bits
Natural = Annotated[int, msgspec.Meta(ge=0)]
ChunkLength = Annotated[int, msgspec.Meta(gt=0, le=MOST_RECORDS)]
_Pieces = Annotated[int, msgspec.Meta(ge=0, le=1 << 16)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
UnixTime = Annotated[float, msgspec.Meta(ge=0, le=1e12)]  # only ever shown to people; 0 is unknown


class Entry(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """One change to a buffer. Each subclass with a tag is a kind of entry, and has a rule in `rules`."""

    def needs_format(self) -> int:
        """The lowest format version that has this entry. Appending it upgrades the buffer to that version."""
        return 1

    def chunk_count(self) -> int:
        """How many chunks are appended with it."""
        return 0

    def check(self) -> None:
        """Raise ValueError unless all holds that the rules take for granted and the types cannot say."""


class Write(Entry, tag=0):
    """Add records. Arrays hold one value for each record, or one for all."""

    count: int
    sizes: np.ndarray
    may_wait: bool
    chunks: list[ChunkLength] = []  # how many records each chunk holds
    key: Key | None = None
    priorities: np.ndarray | None = None  # NaN takes the default
    versions: np.ndarray | None = None
    groups: list[Key | None] | None = None
    group_sizes: list[Natural] | None = None
    episodes: list[Any] | None = None  # int, str, bytes or None
    episode_ends: list[bool] | None = None
    set_aside: np.ndarray | None = None

    def chunk_count(self) -> int:
        return len(self.chunks)

    def set_episodes(self, keys: np.ndarray, ends: np.ndarray, encoded: bool) -> None:
        """An entry that is not encoded keeps its arrays. Lists of thousands cost more than the write."""
        as_arrays = not encoded and keys.dtype == np.int64
        self.episodes = cast("list[Any]", keys) if as_arrays else keys.tolist()
        self.episode_ends = cast("list[bool]", ends) if as_arrays else ends.tolist()

    def make_encodable(self) -> None:
        """For an entry that goes into the state, which a snapshot may encode."""
        if isinstance(self.episodes, np.ndarray):
            self.set_episodes(self.episodes, self.episode_ends, encoded=True)

    def check(self) -> None:
        count = self.count
        require(0 < count < MOST_IDS and (not self.chunks or sum(self.chunks) == count), "counts")
        for values, kind in ((self.sizes, "i"), (self.versions, "i"), (self.priorities, "f")):
            require(values is None or (values.dtype.kind == kind and len(values) in (1, count)), "arrays")
        require(self.priorities is None or not np.isinf(self.priorities).any(), "priorities")
        require(self.sizes.max() < MOST_RECORD_BYTES, "sizes")
        for each in (self.groups, self.group_sizes, self.episodes, self.episode_ends, self.set_aside):
            require(each is None or len(each) == count, "lengths")
        require(self.set_aside is None or self.set_aside.dtype == bool, "arrays")
        require(not self.episodes or {list, dict}.isdisjoint(map(type, self.episodes)), "episodes")


class Withdraw(Entry, tag=1):
    """Take back a parked write."""

    sequence: int


class Claim(Entry, tag=2):
    """Lease up to `most` units if there are at least `least`: the first free candidates, else the oldest."""

    subscription: str
    unit: UnitName
    least: Natural
    most: Natural
    min_version: int | None = None
    candidates: np.ndarray | None = None

    def check(self) -> None:
        require(self.candidates is None or is_int64(self.candidates), "ids")


class Ack(Entry, tag=3):
    """Acknowledge leases, each named by the sequence of its Claim."""

    leases: list[int]


class GiveBack(Entry, tag=4):
    """End a lease without acknowledging it."""

    lease: int
    reason: Literal["requeued", "failed", "unseen"]
    delay: Seconds = 0.0


class EndDelay(Entry, tag=5):
    """End the delay that the GiveBack at this position started."""

    delay: int


class Use(Entry, tag=6):
    """Count samples for all handles. Void if flow control does not allow them."""

    units: Natural
    ids: np.ndarray

    def check(self) -> None:
        require(is_int64(self.ids), "ids")


class _AboutRecords(Entry):
    ids: np.ndarray

    def check(self) -> None:
        require(is_int64(self.ids), "ids")


class Prioritize(_AboutRecords, tag=7):
    """Set priorities."""

    priorities: np.ndarray

    def check(self) -> None:
        values = self.priorities
        require(
            is_int64(self.ids) and values.dtype.kind == "f" and len(values) == len(self.ids), "priorities"
        )
        require(np.isfinite(values).all(), "priorities")


class Delete(_AboutRecords, tag=8):
    """Remove records."""


class Requeue(_AboutRecords, tag=9):
    """Bring back records that were set aside."""


class TimeOutGroups(Entry, tag=10):
    """Give up on incomplete groups."""

    groups: list[int]


class SetWriters(Entry, tag=11):
    """How many times the handle is now registered as a writer."""

    count: int


class Heartbeat(Entry, tag=12):
    """All that the handle knows it holds. Whatever else it holds is let go."""

    writers: int
    leases: list[int]
    writes: list[int]


class Expire(Entry, tag=13):
    """Let go of what a silent handle holds. Void if it has appended since its entry `sequence`."""

    handle: int
    sequence: int


class Leave(Entry, tag=14):
    """The handle has closed."""


class Configure(Entry, tag=15):
    """Void unless the buffer is at `revision`, which is 0 before it has settings."""

    revision: int
    settings: Settings

    def needs_format(self) -> int:
        settings = self.settings
        is_new = settings.noted_fields or settings.framing or settings.min_group_size
        return 2 if is_new or settings.max_lease_seconds else 1

    def check(self) -> None:
        require(not self.settings.unknown_subscriptions, "settings")


class Checkpoint(Entry, tag=16):
    """The entry's chunks hold the state as of position `covers`. With `restores`, they start the buffer."""

    covers: int
    pieces: _Pieces
    size: int
    restores: bool = False

    def chunk_count(self) -> int:
        return self.pieces


class Upload(Entry, tag=17):
    """Carries chunks for a coming `Checkpoint` that restores."""

    pieces: _Pieces

    def chunk_count(self) -> int:
        return self.pieces


def _pack_array(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"cannot encode {type(array).__name__}")
    return dtype_name(array.dtype), np.ascontiguousarray(array).data.cast("B") if array.size else b""


def _unpack_array(kind: type, packed: Any) -> np.ndarray:
    name, data = packed
    return np.frombuffer(data, named_dtype(name))


def decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    """A MessagePack decoder that also reads arrays."""
    return msgspec.msgpack.Decoder(kind, dec_hook=_unpack_array)


pack = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode


def require(holds: Any, what: str) -> None:
    """Raise ValueError unless `holds`."""
    if not holds:
        raise ValueError(f"its {what} are not valid")


def is_int64(values: np.ndarray) -> bool:
    """Whether the array can hold ids."""
    return values.dtype == np.int64


def chunk_key(handle: int, sequence: int, index: int) -> str:
    """A chunk is named after its entry, so that its key is known before the entry has a position."""
    return f"{handle:016x}-{sequence}-{index}"


def chunk_keys(handle: int, sequence: int, count: int) -> list[str]:
    """The keys of all the chunks of one entry."""
    return [chunk_key(handle, sequence, index) for index in range(count)]
