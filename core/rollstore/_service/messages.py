"""What a client and an actor say to each other."""

from typing import Any, NamedTuple

from rollstore._config.config import StorageConfig
from rollstore._format.settings import Settings


class Request(NamedTuple):
    handle: int
    epoch: int  # counts the client's joins; whatever was asked before the last one is void
    number: int
    revision: int  # of the settings that the client has
    method: str
    args: tuple[Any, ...]


class Reply(NamedTuple):
    value: Any = None
    error: Exception | None = None
    settings: tuple[int, Settings] | None = None  # with their revision, if the client lacks them
    unknown_client: bool = False


class Again(NamedTuple):
    """The call took and stored nothing, and the client should repeat it."""

    why: str = ""


class Place(NamedTuple):
    """Which storage is meant. Two openers of one name must agree on it."""

    storage_type: str | None  # None if the opener gave only a name
    path: str
    file: str | None  # what the path means as a file name, in the opener's working directory
    options: dict[str, Any]
    shards: int


class Plan(NamedTuple):
    """What an actor is started, and restarted, with."""

    config: StorageConfig
    factory: Any
    place: Place
    directory: str
    shard: int


class Join(NamedTuple):
    config: StorageConfig
    place: Place | None  # None when the client joins again
    snapshot: str | None = None
    writers: int | None = 0  # None while a change is in doubt
    leases: frozenset[int] = frozenset()


class Welcome(NamedTuple):
    path: str
    shards: int
    node: str
