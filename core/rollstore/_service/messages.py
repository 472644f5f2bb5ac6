"""What a client and a server say to each other."""

from typing import Any, Literal, NamedTuple

import numpy as np

from rollstore._config.config import StorageConfig
from rollstore._engine.interface import Change, Found, Reason
from rollstore._format.settings import Settings
from rollstore._records.column_set import ColumnSet
from rollstore._selection.read import Read

Reach = Literal["memory", "storage"] | None
"""From where a client can get payloads itself."""


class Request(NamedTuple):
    handle: int
    epoch: int  # counts the client's joins; whatever was asked before the last one is void
    serial: int
    revision: int  # of the settings that the client has
    call: Any  # a `Command`, or one of the calls below
    received: tuple[int, ...] = ()  # the serials whose replies have arrived since the last request


class Reply(NamedTuple):
    value: Any = None
    error: Exception | None = None
    settings: tuple[int, Settings] | None = None  # with their revision, if the client lacks them
    unknown_client: bool = False
    was_expired: bool = False
    warnings: tuple[str, ...] = ()  # for the client's log


class Again(NamedTuple):
    """The call took and stored nothing, and the client should repeat it."""

    why: str = ""


class Address(NamedTuple):
    """Which storage is meant. Two openers of one name must agree on it."""

    storage_type: str | None  # None if the opener gave only a name
    path: str
    file: str | None  # what the path means as a file name, in the opener's working directory
    options: dict[str, Any]
    shards: int


class Plan(NamedTuple):
    """What a server is started, and restarted, with."""

    config: StorageConfig
    factory: Any
    address: Address
    directory: str
    shard: int


class Join(NamedTuple):
    """Starts a session, or goes on with one after a doubt. It says all that the client knows it holds."""

    config: StorageConfig
    address: Address | None  # None when the client joins again
    snapshot: str | None = None  # a path, or empty for the one that `SendSnapshot` brought
    writers: int | None = 0  # None while a change is in doubt
    leases: frozenset[int] = frozenset()
    identity: int = 0  # of the buffer, if the client has met it before


class MemoryName(NamedTuple):
    """How a client on the server's host finds its shared memory."""

    process: int
    descriptor: int
    label: str


class Welcome(NamedTuple):
    path: str
    shards: int
    node: str
    identity: int = 0
    """Differs from that of any earlier or later buffer of this name."""
    memory: MemoryName | None = None
    sharing: str = "private"  # of the storage


class WriteCall(NamedTuple):
    batch: ColumnSet
    sizes: np.ndarray
    key: int | str
    timeout: float


class ReadCall(NamedTuple):
    read: Read
    timeout: float
    waited: float
    reaches: Reach = None
    loops: bool = False  # it follows the acknowledgement of an equal read at once


class Slot(NamedTuple):
    """A part of the shared memory, for one write."""

    memory: str
    offset: int
    size: int
    token: int


class TakeSlot(NamedTuple):
    """Gives a `Slot`, or None if there is no memory."""

    size: int
    unused: int = 0  # the token of one that the client gives back


class SlotWrite(NamedTuple):
    """A write whose columns lie in a slot, which it uses up. Gives `Stored`, or None for an unknown slot."""

    token: int
    call: WriteCall


class Stored(NamedTuple):
    ids: np.ndarray | Again
    next_slot: Slot | None


class InSlots(NamedTuple):
    """Where each record lies in shared memory. The token 0 means that a record has no slot.

    `others` has a row for every record, with the fields that are not in a slot.
    """

    memory: str
    offsets: np.ndarray
    tokens: np.ndarray
    indices: np.ndarray
    others: ColumnSet


class InChunk(NamedTuple):
    """Some of the records, or one field of them, in the storage."""

    field: str | None
    key: str
    among: np.ndarray  # their indices in the batch
    inside: np.ndarray  # and in the chunk


class Located(NamedTuple):
    """What a read found, without the columns, and where those lie."""

    found: Found
    places: InSlots | list[InChunk]


class TakeTurn(NamedTuple):
    """Gives a `Turn` to append one write to the storage, or None if that would not pay."""

    records: int
    size: int
    key: int | str = ""


class Turn(NamedTuple):
    """The entry is void if the session has appended another meanwhile."""

    sequence: int
    oldest_open: int
    format: int
    next_id: int
    position: int
    header: bytes  # at that position, which shows that it is the same log


class FindWrite(NamedTuple):
    """Gives the ids of the write with this key, or None if it is not stored."""

    key: int | str


class StartSnapshot(NamedTuple):
    """Saves one for this client to fetch, and gives a number for it."""


class FetchSnapshot(NamedTuple):
    """Gives some bytes of it. After the last, it gives none and the snapshot is removed."""

    number: int
    offset: int


class Ack(NamedTuple):
    """With `then`, it may give that read's lease too. See `ahead`."""

    leases: list[int]
    change: Change | None
    then: ReadCall | None = None


class GiveBack(NamedTuple):
    lease: int
    reason: Reason
    delay: float
    change: Change | None


class SetWriters(NamedTuple):
    """Unlike a change, it is safe to repeat."""

    writers: int


class Cancel(NamedTuple):
    serial: int


class Ping(NamedTuple):
    pass


class Leave(NamedTuple):
    pass


class Destroy(NamedTuple):
    pass


# These need no session.


class Forget(NamedTuple):
    handle: int


class SendSnapshot(NamedTuple):
    """A part of a snapshot from which this handle's first `Join` will restore the buffer."""

    offset: int
    data: np.ndarray


class Stop(NamedTuple):
    """With an address, it refuses to stop a buffer that is on other storage."""

    address: Address | None = None
    only_if_unused: bool = False


class HasOpen(NamedTuple):
    file: str


ON_THE_WIRE: list[type] = [
    kind
    for kind in list(vars().values())
    if isinstance(kind, type) and kind.__module__ == __name__ and kind not in (Plan, Stop, HasOpen)
]
"""Those that are left out pass only between Ray and its actors."""
