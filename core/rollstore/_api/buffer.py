"""The handle for threads."""

import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from rollstore._api.batch_writer import BatchWriter
from rollstore._api.handle import Handle
from rollstore._api.lease import Lease, deliveries_of
from rollstore._api.protocols import PathLike, Queue, Reader, Writer
from rollstore._api.reads import StrategySpec, UnitSpec
from rollstore._api.scan import ScanPlan
from rollstore._base.waiting import run
from rollstore._batches.batch import Batch
from rollstore._batches.intake import record_ids
from rollstore._config.config import StorageConfig
from rollstore._format import settings as _settings
from rollstore._storage.backend import Sharing


class Buffer(Writer, Reader, Queue):
    """A queue, replay buffer and data set in one. Get it from `rollstore.open`.

    Thread-safe, and picklable where the storage is shared. An unpickled or forked handle is a new handle.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def name(self) -> str:
        """The buffer's name in its storage."""
        return self._handle.config.name

    @property
    def sharing(self) -> Sharing:
        """Who can open this same buffer: "private" (nobody), this "process", this "host" or the "network"."""
        return self._handle.engine.sharing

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
        handle = self._handle
        if priority is group is group_size is key is timeout is None and not handle.hooks:
            ids = handle.engine.write_quickly(data, version, episode)
            if ids is not None:
                return ids
        return run(
            handle.write(handle.prepare(data, priority, version, group, group_size, episode), key, timeout)
        )

    def acquire(self) -> int:
        return self._handle.engine.change_writers(+1)

    def release(self) -> int:
        return self._handle.engine.change_writers(-1)

    def writer(self, *, max_records: int = 256, max_age: float = 0.1) -> BatchWriter:
        return BatchWriter(self._handle, max_records, max_age)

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
        handle = self._handle
        plain = strategy == "uniform" and unit is None and min_version is timeout is seed is None
        if plain and not handle.hooks and type(n) is int and 0 < n < 2**62:
            batch = handle.engine.sample_quickly(n)
            if batch is not None:
                return batch
        return run(handle.sample(n, strategy, unit, min_version, timeout, seed))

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
        handle = self._handle
        plan = ScanPlan(
            batch_size,
            shuffle,
            epochs,
            offset,
            shard,
            drop_last,
            handle.config.seed if seed is None else seed,
        )
        return map(handle.observed, plan.batches(lambda: handle.engine))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        self._handle.update_priorities(ids, priorities)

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
    ) -> Lease:
        steps = self._handle.lease(n, strategy, unit, subscription, min_version, partial, timeout)
        return Lease(self._handle, run(steps))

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
        while True:
            delivery = run(self._handle.lease(n, strategy, unit, subscription, min_version, partial, timeout))
            if self._handle.ack_taken(delivery):
                return delivery.batch

    def ack(self, *leases: Lease) -> None:
        self._handle.ack(deliveries_of(leases))

    def delete(self, ids: Any) -> int:
        """Remove records, leased or not, and return how many there were."""
        return self._handle.engine.delete(record_ids(ids))

    def set_aside(self) -> Batch:
        """The records that failed too often, lack a required field or belong to a group that never completed.

        They take no room and are not read until you `requeue` them. `delete` removes them.
        """
        return self._handle.engine.set_aside()

    def requeue(self, ids: Any) -> int:
        """Bring back records that were set aside, and return how many there were."""
        return self._handle.engine.requeue(record_ids(ids))

    def stats(self) -> dict[str, Any]:
        """Sizes, the state of each subscription, running totals and the stored settings, as plain data."""
        return self._handle.engine.stats()

    def reconfigure(self, **settings: Any) -> None:
        """Change stored settings for all handles. None puts a setting back to its default."""
        self._handle.engine.reconfigure(_settings.checked(settings))

    def compact(self) -> None:
        """Give space back now. It also happens by itself as the log grows."""
        self._handle.engine.compact()

    def snapshot(self, path: PathLike) -> None:
        """Save the buffer, as it is when this call ends, to one file for `rollstore.restore`."""
        self._handle.engine.snapshot(os.fspath(path))

    def destroy(self) -> None:
        """Remove the buffer and all its records from the storage, for every handle, and close."""
        self._handle.engine.destroy()

    def close(self) -> None:
        """Give back this handle's leases and its places as a writer, and let go of the storage."""
        self._handle.close()

    def __len__(self) -> int:
        return self._handle.engine.size()

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Buffer {self._handle}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (type(self), self._handle.config_for_another("pickled"))


def reopen(kind: type, config: StorageConfig) -> Any:
    return kind(Handle(config))
