"""The three things that a buffer is. Ask for just the one that your code uses."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from rollstore._api.reads import StrategySpec, UnitSpec
from rollstore._batches.batch import Batch

if TYPE_CHECKING:
    from rollstore._api.batch_writer import BatchWriter
    from rollstore._api.lease import Lease

PathLike = str | os.PathLike[str]


@runtime_checkable
class Writer(Protocol):
    """The side of collectors and rollout workers."""

    def write(
        self,
        data: Any,
        *,
        priority: Any = None,
        version: Any = None,
        group: Any = None,
        group_size: Any = None,
        episode: Any = None,
        key: int | str | None = None,
        timeout: float | None = None,
    ) -> np.ndarray:
        """Store a record, a sequence of records or a Batch, all or nothing, and return the ids.

        Metadata takes one value or one for each record. A write that repeats a recent `key` stores
        nothing and returns the first one's ids.
        """

    def acquire(self) -> int:
        """Count this handle as a writer, and return the number of writers. Starts an ended stream again."""

    def release(self) -> int:
        """Undo one `acquire`, and return the number of writers. At zero the stream ends."""

    def writer(self, *, max_records: int = 256, max_age: float = 0.1) -> "BatchWriter":
        """A context manager that acquires, joins small writes into larger ones, and releases."""


@runtime_checkable
class Reader(Protocol):
    """Reads that leave the records in place."""

    def sample(
        self,
        n: int,
        *,
        strategy: StrategySpec = "uniform",
        unit: UnitSpec = None,
        min_version: int | None = None,
        timeout: float | None = None,
        seed: int | None = None,
    ) -> Batch:
        """Pick `n` units. A random strategy draws with replacement, so one eligible unit is enough.

        `seed` decides this draw alone, in place of the handle's random state.
        """

    def scan(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        epochs: int | None = 1,
        offset: int = 0,
        shard: tuple[int, int] | None = None,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> Iterator[Batch]:
        """Iterate over the records that are stored when it starts, oldest first, changing nothing.

        `offset` skips that many of the records that this same call would give. `shard` is (rank, world).
        `epochs=None` goes on for ever. `seed` orders a shuffle, and defaults to the handle's.
        """

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set finite priorities. Ids that have left are ignored; of repeated ids the last wins.

        `batch.step_ids` takes a priority for each step or for each window. Padding is ignored.
        """


@runtime_checkable
class Queue(Protocol):
    """Reads that give each record to one reader of each subscription."""

    def lease(
        self,
        n: int,
        *,
        strategy: StrategySpec = "fifo",
        unit: UnitSpec = None,
        subscription: str = "default",
        min_version: int | None = None,
        partial: bool = False,
        timeout: float | None = None,
    ) -> "Lease":
        """Wait for `n` units and hold them until they are acknowledged, or this handle dies.

        Records below `min_version` are acknowledged unseen. With `partial`, a timeout gives what there
        is, which may be nothing. After the end of the stream it gives what is left, then EndOfStream.
        """

    def take(
        self,
        n: int,
        *,
        strategy: StrategySpec = "fifo",
        unit: UnitSpec = None,
        subscription: str = "default",
        min_version: int | None = None,
        partial: bool = False,
        timeout: float | None = None,
    ) -> Batch:
        """Lease and acknowledge at once."""

    def ack(self, *leases: "Lease") -> None:
        """Acknowledge all of these leases or, if one was lost, none."""
