"""What a handle needs from its engine, whether that runs in this process or in a server."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Literal, NamedTuple

import msgspec
import numpy as np

from rollstore._base.waiting import Steps, T
from rollstore._batches.intake import WriteOptions
from rollstore._format.settings import Settings
from rollstore._records.column_set import ColumnSet
from rollstore._selection.read import Read
from rollstore._storage.backend import Sharing

Reason = Literal["requeued", "failed", "unseen"]


class Found(NamedTuple):
    """What a read gives."""

    lease: Any  # for `ack` and `give_back`; None for a sample, and for a lease of nothing
    batch: ColumnSet


class Change(NamedTuple):
    """New values for some fields of the records with these ids."""

    ids: np.ndarray
    values: ColumnSet

    def for_shards(self, shards: int) -> "dict[int, Change]":
        own_ids, owners = np.divmod(self.ids, shards)
        indices = {shard: np.flatnonzero(owners == shard) for shard in np.unique(owners).tolist()}
        return {shard: Change(own_ids[own], self.values.take(own)) for shard, own in indices.items()}


class Command(msgspec.Struct, Generic[T]):
    """An operation that never waits, as plain data. So it runs the same here, in a server and on shards."""

    slow: ClassVar[bool] = False  # it takes the lock itself when it needs it, and a server gives it a thread
    locks_itself: ClassVar[bool] = False  # since entering the session would store the staged records

    def run(self, engine: Any) -> T:
        """Do it on a `LocalEngine`. After a lost reply it may run twice."""
        raise NotImplementedError

    def for_shards(self, shards: int) -> "dict[int, Command[T]]":
        """What each shard has to run. By default all run the same."""
        return dict.fromkeys(range(shards), self)

    def rehearsal(self) -> "Command[Any] | None":
        """What to run on every shard first, if one could refuse after another has changed something."""
        return None

    def merged(self, results: list[T]) -> T:
        """One result from those of the shards, in which the ids are already those of the whole buffer."""
        return results[0]


class Engine(ABC):
    """Thread-safe. Arguments are already checked; timeouts are seconds, or infinity."""

    does_io: bool
    """Whether calls are too slow to run on an event loop."""

    shared_path: str | None
    """The path at which another handle finds this buffer; None if it cannot."""

    sharing: Sharing

    stacks_as_it_sends = False
    """Whether it copies large arrays end to end anyway, so that a write need not stack them first."""

    @property
    @abstractmethod
    def settings(self) -> Settings:
        """As last seen."""

    def stage(self, data: Any, options: WriteOptions) -> np.ndarray | None:
        """Store unchecked data if that needs no checks, I/O or waiting. Otherwise return None."""
        return None

    def sample_at_once(self, read: Read) -> ColumnSet | None:
        """Serve a sample if it is of the commonest kind and needs no waiting. Otherwise return None."""
        return None

    def prioritize_at_once(self, ids: Any, priorities: Any) -> bool:
        """Set unchecked priorities if that is as quick as checking them. Otherwise return False."""
        return False

    @abstractmethod
    def write(
        self, batch: ColumnSet, sizes: np.ndarray, key: int | str | None, timeout: float
    ) -> Steps[np.ndarray]:
        """Store a batch with its metadata. `sizes` is what `measure` gives."""

    @abstractmethod
    def read(self, read: Read, timeout: float) -> Steps[Found]: ...

    @abstractmethod
    def execute(self, command: Command[T]) -> T: ...

    @abstractmethod
    def ack(self, leases: Sequence[Any], change: Change | None = None) -> None:
        """With a change, it does both or neither. A RecordError leaves the leases held."""

    @abstractmethod
    def give_back(self, lease: Any, reason: Reason, delay: float, change: Change | None = None) -> None:
        """With a change, as `ack`."""

    @abstractmethod
    def change_writers(self, change: int) -> int: ...

    @abstractmethod
    def destroy(self) -> None:
        """Remove the buffer from its storage, and close."""

    @abstractmethod
    def close(self) -> None: ...
