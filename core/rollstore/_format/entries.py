"""The entries of the log. Their tags, fields and order of fields are the stored format."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from rollstore._base.errors import CorruptionError, RecordError
from rollstore._format import envelope
from rollstore._format.codec import MOST_RECORDS
from rollstore._format.settings import Settings
from rollstore._records.dtypes import dtype_name, named_dtype

Key = int | str
UnitName = Literal["records", "groups", "episodes"]
MOST_IDS = 2**62
Natural = Annotated[int, msgspec.Meta(ge=0)]
_Int64 = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_ChunkLength = Annotated[int, msgspec.Meta(gt=0, le=MOST_RECORDS)]
_Pieces = Annotated[int, msgspec.Meta(ge=0, le=1 << 16)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    pass


class Write(_Entry, tag=0):
    """Arrays hold one value for each record, or one for all."""

    count: int
    sizes: np.ndarray
    may_wait: bool
    chunks: list[_ChunkLength] = []  # how many records each chunk holds
    key: Key | None = None
    priorities: np.ndarray | None = None  # NaN takes the default
    versions: np.ndarray | None = None
    groups: list[Key | None] | None = None
    group_sizes: list[Natural] | None = None
    episodes: list[Any] | None = None  # int, str, bytes or None
    episode_ends: list[bool] | None = None
    set_aside: np.ndarray | None = None


class Withdraw(_Entry, tag=1):
    """Take back a parked write."""

    number: int


class Claim(_Entry, tag=2):
    """Lease up to `most` units if there are at least `least`: the first free candidates, else the oldest."""

    subscription: str
    unit: UnitName
    least: Natural
    most: Natural
    min_version: int | None = None
    candidates: np.ndarray | None = None


class Ack(_Entry, tag=3):
    leases: list[int]


class GiveBack(_Entry, tag=4):
    lease: int
    reason: Literal["requeued", "failed", "unseen"]
    delay: Seconds = 0.0


class EndDelay(_Entry, tag=5):
    delay: int


class Use(_Entry, tag=6):
    """Count samples for all handles. Void if flow control does not allow them."""

    units: Natural
    ids: np.ndarray


class Prioritize(_Entry, tag=7):
    ids: np.ndarray
    priorities: np.ndarray


class Delete(_Entry, tag=8):
    ids: np.ndarray


class Requeue(_Entry, tag=9):
    """Bring back records that were set aside."""

    ids: np.ndarray


class TimeOutGroups(_Entry, tag=10):
    groups: list[int]


class SetWriters(_Entry, tag=11):
    """How many places as a writer the handle now holds."""

    count: int


class Heartbeat(_Entry, tag=12):
    """All that the handle knows it holds. Whatever else it holds is let go."""

    writers: int
    leases: list[int]
    writes: list[int]


class Expire(_Entry, tag=13):
    """Let go of what a silent handle holds. Void if it has appended since its entry `number`."""

    handle: int
    number: int


class Leave(_Entry, tag=14):
    pass


class Configure(_Entry, tag=15):
    """Void unless the buffer is at `revision`, which is 0 before it has settings."""

    revision: int
    settings: Settings


class Checkpoint(_Entry, tag=16):
    """The entry's chunks hold the state as of position `covers`. With `restores`, they start the buffer."""

    covers: int
    pieces: _Pieces
    size: int
    restores: bool = False


class Upload(_Entry, tag=17):
    """Carries chunks for a coming `Checkpoint` that restores."""

    pieces: _Pieces


Entry = (
    Write | Withdraw | Claim | Ack | GiveBack | EndDelay | Use | Prioritize | Delete | Requeue
    | TimeOutGroups | SetWriters | Heartbeat | Expire | Leave | Configure | Checkpoint | Upload
)  # fmt: skip


class Header(msgspec.Struct, array_like=True):
    handle: _Int64
    number: _Int64  # counts up for each handle; a repeat is void, which makes retries safe
    oldest_open: int  # the handle has seen the outcomes of all its parked writes before this number
    entry: Entry


def _pack_array(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"cannot encode {type(array).__name__}")
    return dtype_name(array.dtype), np.ascontiguousarray(array).data.cast("B") if array.size else b""


def _unpack_array(kind: type, packed: Any) -> np.ndarray:
    name, data = packed
    return np.frombuffer(data, named_dtype(name))


def decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_unpack_array)


pack = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode
_unpack_header = decoder(Header).decode


def require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"its {what} are not valid")


def is_int64(values: np.ndarray) -> bool:
    return values.dtype == np.int64


def check_write(entry: Write) -> None:
    count = entry.count
    require(0 < count < MOST_IDS and (not entry.chunks or sum(entry.chunks) == count), "counts")
    for values, kind in ((entry.sizes, "i"), (entry.versions, "i"), (entry.priorities, "f")):
        require(values is None or (values.dtype.kind == kind and len(values) in (1, count)), "arrays")
    require(entry.priorities is None or not np.isinf(entry.priorities).any(), "priorities")
    for each in (entry.groups, entry.group_sizes, entry.episodes, entry.episode_ends, entry.set_aside):
        require(each is None or len(each) == count, "lengths")
    require(entry.set_aside is None or entry.set_aside.dtype == bool, "arrays")
    require(not entry.episodes or {list, dict}.isdisjoint(map(type, entry.episodes)), "episodes")


def _check(entry: Entry) -> None:
    """What the rules take for granted, and the types cannot say."""
    if type(entry) is Write:
        require(entry.chunks, "chunks")
        check_write(entry)
    elif type(entry) is Claim:
        require(entry.candidates is None or is_int64(entry.candidates), "ids")
    elif isinstance(entry, Use | Prioritize | Delete | Requeue):
        require(is_int64(entry.ids), "ids")
        if isinstance(entry, Prioritize):
            values = entry.priorities
            require(values.dtype.kind == "f" and len(values) == len(entry.ids), "priorities")
            require(np.isfinite(values).all(), "priorities")


def encode_header(header: Header) -> bytes:
    body = pack(header)
    if isinstance(header.entry, Write | Configure):
        try:  # once stored, an entry that cannot be read would shut everyone out
            _check(_unpack_header(body).entry)
        except (msgspec.DecodeError, ValueError) as error:
            raise RecordError(f"this cannot be stored: {error}. Nothing was written.") from None
    return envelope.seal([body])


def decode_header(data: bytes, position: int) -> Header:
    what = f"log entry {position}"
    body = envelope.unseal(data, what)
    try:
        header: Header = _unpack_header(body)
        _check(header.entry)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise CorruptionError(f"{what} is malformed: {error}") from error
    return header


def chunk_key(handle: int, number: int, index: int) -> str:
    return f"{handle:016x}-{number}-{index}"


def chunk_keys(handle: int, number: int, count: int) -> list[str]:
    return [chunk_key(handle, number, index) for index in range(count)]
