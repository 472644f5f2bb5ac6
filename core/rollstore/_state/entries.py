"""The entries of the log. Their tags, fields and order of fields are the stored format."""

from typing import Any, Literal

import msgspec
import numpy as np

from rollstore._errors import CorruptionError
from rollstore._records import frames
from rollstore._records.dtypes import dtype_name, named_dtype
from rollstore._settings import Settings

Key = int | str
UnitName = Literal["records", "groups", "episodes"]


class _Entry(msgspec.Struct, array_like=True):
    pass


class Write(_Entry, tag=0):
    """Arrays hold one value for each record, or one for all."""

    count: int
    sizes: np.ndarray
    may_wait: bool
    chunks: list[int] = []  # how many records each chunk holds
    key: Key | None = None
    priorities: np.ndarray | None = None  # NaN takes the default
    versions: np.ndarray | None = None
    groups: list[Key | None] | None = None
    group_sizes: list[int] | None = None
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
    least: int
    most: int
    min_version: int | None = None
    candidates: np.ndarray | None = None


class Ack(_Entry, tag=3):
    leases: list[int]


class GiveBack(_Entry, tag=4):
    lease: int
    reason: Literal["requeued", "failed", "unseen"]
    delay: float = 0.0


class EndDelay(_Entry, tag=5):
    delay: int


class Use(_Entry, tag=6):
    """Count samples for all handles. Void if flow control does not allow them."""

    units: int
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
    pieces: int
    size: int
    restores: bool = False


class Upload(_Entry, tag=17):
    """Carries chunks for a coming `Checkpoint` that restores."""

    pieces: int


Entry = (
    Write | Withdraw | Claim | Ack | GiveBack | EndDelay | Use | Prioritize | Delete | Requeue
    | TimeOutGroups | SetWriters | Heartbeat | Expire | Leave | Configure | Checkpoint | Upload
)  # fmt: skip


class Header(msgspec.Struct, array_like=True):
    handle: int
    number: int  # counts up for each handle; a repeat is void, which makes retries safe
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


def encode_header(header: Header) -> bytes:
    return frames.seal([pack(header)])


def decode_header(data: bytes, position: int) -> Header:
    what = f"log entry {position}"
    try:
        return _unpack_header(frames.unseal(data, what))  # type: ignore[no-any-return]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptionError(f"{what} is malformed: {error}") from error


def chunk_key(handle: int, number: int, index: int) -> str:
    return f"{handle:016x}-{number}-{index}"


def chunk_keys(handle: int, number: int, count: int) -> list[str]:
    return [chunk_key(handle, number, index) for index in range(count)]
