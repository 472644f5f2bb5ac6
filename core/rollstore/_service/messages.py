"""What a client and a server say to each other."""

from typing import Any, NamedTuple

import numpy as np

from rollstore._config.config import StorageConfig
from rollstore._engine.interface import Change, Reason
from rollstore._format.settings import Settings
from rollstore._records.column_set import ColumnSet
from rollstore._selection.read import Read


class Request(NamedTuple):
    handle: int
    epoch: int  # counts the client's joins; whatever was asked before the last one is void
    serial: int
    revision: int  # of the settings that the client has
    call: Any  # a `Command`, or one of the calls below


class Reply(NamedTuple):
    value: Any = None
    error: Exception | None = None
    settings: tuple[int, Settings] | None = None  # with their revision, if the client lacks them
    unknown_client: bool = False
    was_expired: bool = False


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
    snapshot: str | None = None
    writers: int | None = 0  # None while a change is in doubt
    leases: frozenset[int] = frozenset()


class Welcome(NamedTuple):
    path: str
    shards: int
    node: str


class WriteCall(NamedTuple):
    batch: ColumnSet
    sizes: np.ndarray
    key: int | str
    timeout: float


class ReadCall(NamedTuple):
    read: Read
    timeout: float
    waited: float


class Ack(NamedTuple):
    leases: list[int]
    change: Change | None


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


class Stop(NamedTuple):
    """With an address, it refuses to stop a buffer that is on other storage."""

    address: Address | None = None
    only_if_unused: bool = False


class HasOpen(NamedTuple):
    file: str
