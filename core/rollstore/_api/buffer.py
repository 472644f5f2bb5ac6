"""The handle for threads."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from rollstore._api import whole_buffer
from rollstore._api.batch_writer import BatchWriter
from rollstore._api.changes import mark_command, mark_name, rewind_command
from rollstore._api.handle import Handle
from rollstore._api.lease import Lease, NewValues, deliveries_of
from rollstore._api.protocols import PathLike, Queue, Reader, Writer
from rollstore._api.reads import StrategySpec, UnitSpec, make_read, subscription_name
from rollstore._api.reservation import HeldRoom, Reservation, hold_room
from rollstore._api.scan import ScanPlan
from rollstore._api.unit_plans import planned
from rollstore._api.view import Conditions, FieldNames, View
from rollstore._base.waiting import run
from rollstore._batches.batch import Batch, with_cursor
from rollstore._batches.intake import WriteOptions, record_ids
from rollstore._config.config import StorageConfig
from rollstore._config.settings import checked
from rollstore._engine import commands
from rollstore._storage.backend import Sharing
from rollstore._storage.snapshot_files import full_path


class Buffer(Writer, Reader, Queue):
    """A queue, replay buffer and data set in one. Get it from `rollstore.open`.

    Its reads also take `fields`, the names of the fields to give, and `where`, conditions on indexed fields.
    `sample` takes `distinct`, for no unit twice. `lease` and `take` take a `budget` such as
    `{"tokens": 32768}`: they then give at most `n` units, whose indexed lengths fit it.
    `write` takes an `attempt`: a higher one replaces the incomplete group under its key.
    `scan` takes `after`, the `cursor` of a batch, and goes on from there.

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
        attempt: Any = None,
    ) -> np.ndarray:
        handle, options = (
            self._handle,
            WriteOptions(version, episode, priority, group, group_size, key, timeout, attempt),
        )
        if not handle.hooks and (ids := handle.engine.stage(data, options)) is not None:
            return ids
        return run(handle.write(handle.prepare(data, options), key, timeout))

    def reserve(self, n: int, *, timeout: float | None = None) -> Reservation:
        """Wait for room for `n` records, and hold it until they are written through the reservation.

        Room that is not used returns at the end of `with`, or when this handle dies.
        """
        room = run(hold_room(self._handle, n, timeout), HeldRoom.release)
        try:
            return Reservation(room)
        except BaseException:  # an interruption
            room.release()
            raise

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
        fields: FieldNames = None,
        where: Conditions = None,
        distinct: bool = False,
    ) -> Batch:
        handle = self._handle
        return handle.sample(
            make_read(
                handle.hooks,
                n,
                strategy,
                unit,
                min_version,
                seed=seed,
                fields=fields,
                where=where,
                distinct=distinct,
            ),
            timeout,
        )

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
        fields: FieldNames = None,
        where: Conditions = None,
        unit: UnitSpec = None,
        after: str | None = None,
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
            fields,
            where,
            None if unit is None else planned(unit, handle.hooks),
            after,
        )
        batches = plan.batches(lambda: handle.engine)
        return itertools.starmap(
            lambda records, cursor: with_cursor(handle.observed(records), cursor), batches
        )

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
        fields: FieldNames = None,
        where: Conditions = None,
        budget: Mapping[str, float] | None = None,
    ) -> Lease:
        handle = self._handle
        read = make_read(
            handle.hooks,
            n,
            strategy,
            unit,
            min_version,
            subscription=subscription_name(subscription),
            partial=partial,
            fields=fields,
            where=where,
            budget=budget,
        )
        delivery = run(handle.read(read, timeout), handle.give_back_unseen)
        try:
            return Lease(handle, delivery)
        except BaseException:  # an interruption
            handle.give_back_unseen(delivery)
            raise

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
        fields: FieldNames = None,
        where: Conditions = None,
        budget: Mapping[str, float] | None = None,
    ) -> Batch:
        handle = self._handle
        read = make_read(
            handle.hooks,
            n,
            strategy,
            unit,
            min_version,
            subscription=subscription_name(subscription),
            partial=partial,
            fields=fields,
            where=where,
            budget=budget,
        )
        return handle.take(read, timeout)

    def ack(self, *leases: Lease) -> None:
        self._handle.ack(deliveries_of(leases))

    def get(self, ids: Any, fields: FieldNames = None) -> Batch:
        """The records with these ids, in this order. Ids that have left are left out, as `batch.ids`
        shows.
        """
        return self._handle.get(ids, fields)

    def update(self, ids: Any, columns: NewValues) -> int:
        """Add or replace top-level fields, with one value for each id, and return how many records
        changed.

        It is all or nothing, and never waits for room. Ids that have left are ignored, and of repeated
        ids the last wins. With `batch.step_ids`, columns are [n, steps, ...], and padding is ignored.
        """
        return self._handle.update(ids, columns)

    def view(self, *, fields: FieldNames = None, where: Conditions = None) -> Reader:
        """A reader whose samples and scans have these `fields` and this `where`."""
        return View(self, fields, where)

    def mark(self, name: str, subscription: str = "default") -> None:
        """Remember what the subscription has acknowledged, so that `rewind` can go back to it.

        Until `unmark`, what it acknowledges or skips from now on stays stored, and takes no room from
        writers.
        """
        self._handle.engine.execute(mark_command(name, subscription))

    def unmark(self, name: str) -> bool:
        """Forget a mark, and let go of the records that only it kept. Returns whether there was one."""
        return self._handle.engine.execute(commands.Unmark(mark_name(name)))

    def rewind(
        self, name: str | None = None, subscription: str = "default", max_version: int | None = None
    ) -> int:
        """Make all that was leased, acknowledged or skipped since the mark unread, and return how many
        came back.

        The subscription's leases are void, and without a name nothing else happens. Unread records of a
        version above `max_version` are set aside.
        """
        return self._handle.engine.execute(rewind_command(name, subscription, max_version))

    def delete(self, ids: Any) -> int:
        """Remove records, leased or not, and return how many there were."""
        return self._handle.engine.execute(commands.Delete(record_ids(ids)))

    def clear(self) -> int:
        """Remove all records, leased and set aside ones too, and return how many there were.

        Ids go on counting, and open episodes go on.
        """
        return whole_buffer.clear(self._handle.engine)

    def summary(self, field: str, *, where: Conditions = None) -> dict[str, Any]:
        """The `count`, `mean`, `std`, `min` and `max` of a numeric field, over the records that have it.

        It loads no other field, and after the first call only from the part of the buffer that has changed.
        """
        return whole_buffer.summary(self._handle.engine, field, where)

    def set_aside(self, reason: str | None = None, *, fields: FieldNames = None) -> Batch:
        """The records that failed too often, lack a required field or belong to a group that never completed.

        `batch.reasons` says why, and `reason` picks one: "failed", "incomplete", "lacking_fields" or
        "discarded". They take no room and are not read until you `requeue` them. `delete` removes them.
        """
        return self._handle.set_aside(reason, fields)

    def requeue(self, ids: Any) -> int:
        """Bring back records that were set aside, and return how many there were."""
        return self._handle.engine.execute(commands.Requeue(record_ids(ids)))

    def stats(self) -> dict[str, Any]:
        """Sizes, subscriptions, clients, what can make calls wait, totals and settings, as plain data."""
        return self._handle.engine.execute(commands.Stats())

    def metrics(self, version: int | None = None) -> dict[str, float]:
        """Sizes, ages, waits and staleness as flat numbers, for W&B or TensorBoard.

        Staleness counts from `version`, that of the weights in training, or else from the newest stored one.
        """
        return self._handle.metrics(version)

    def reconfigure(self, **settings: Any) -> None:
        """Change stored settings for all handles. None puts a setting back to its default."""
        self._handle.engine.execute(commands.Reconfigure(checked(settings)))

    def compact(self) -> None:
        """Give space back now. It also happens by itself as the log grows."""
        self._handle.engine.execute(commands.Compact())

    def snapshot(self, path: PathLike) -> None:
        """Save the buffer, as it is when this call ends, to one file for `rollstore.restore`."""
        self._handle.engine.execute(commands.SaveSnapshot(full_path(path)))

    def destroy(self) -> None:
        """Remove the buffer and all its records from the storage, for every handle, and close."""
        self._handle.engine.destroy()

    def close(self) -> None:
        """Give back this handle's leases, release what it has acquired, and let go of the storage."""
        self._handle.close()

    def __len__(self) -> int:
        return self._handle.engine.execute(commands.Size())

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


def config_of(buffer: Any) -> StorageConfig | None:
    """Of an open `Buffer` or `AsyncBuffer`; None for anything else."""
    handle = getattr(buffer, "_handle", None)
    return handle.config if isinstance(handle, Handle) else None


def reopen(kind: type, config: StorageConfig) -> Any:
    return kind(Handle(config))
