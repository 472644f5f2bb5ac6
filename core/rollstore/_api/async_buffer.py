"""The handle for coroutines."""

from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypeVar

import numpy as np

from rollstore._api.batch_writer import AsyncBatchWriter
from rollstore._api.buffer import Buffer, reopen
from rollstore._api.changes import mark_command, mark_name, rewind_command
from rollstore._api.handle import Delivery, Handle
from rollstore._api.lease import AsyncLease, NewValues, deliveries_of
from rollstore._api.protocols import PathLike, Reader
from rollstore._api.reads import StrategySpec, UnitSpec, make_read, subscription_name
from rollstore._api.reservation import AsyncReservation, HeldRoom, hold_room
from rollstore._api.view import Conditions, FieldNames, View
from rollstore._base.waiting import T, call, run_async
from rollstore._batches.batch import Batch
from rollstore._batches.intake import WriteOptions, record_ids
from rollstore._config.settings import checked
from rollstore._engine import commands
from rollstore._engine.interface import Command
from rollstore._selection.read import Read
from rollstore._storage.backend import Sharing
from rollstore._storage.snapshot_files import full_path

Context = TypeVar("Context", bound=AbstractAsyncContextManager[Any, None])


class Pending(Coroutine[Any, Any, Context]):
    """A coroutine whose result is a context manager, so that `await` and `async with` both work on it."""

    def __init__(self, coroutine: Coroutine[Any, Any, Context]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, Context]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> Context:
        self._result = await self._coroutine
        return self._result

    async def __aexit__(self, *error: Any) -> None:
        await self._result.__aexit__(*error)


class AsyncBuffer:
    """A `Buffer` for coroutines, with the same methods and `size()` for `len`. Get it from `open_async`.

    I/O runs in the loop's threads, and a waiting call holds no thread. A cancelled read takes nothing.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def name(self) -> str:
        """The buffer's name in its storage."""
        return self._handle.config.name

    @property
    def sharing(self) -> Sharing:
        """See `Buffer.sharing`."""
        return self._handle.engine.sharing

    async def _call(self, action: Callable[..., T], *args: Any) -> T:
        return await call(self._handle.engine.does_io, action, *args)

    async def _execute(self, command: Command[T]) -> T:
        engine = self._handle.engine
        return await call(engine.does_io or command.slow, engine.execute, command)

    async def _read(self, read: Read, timeout: float | None) -> Delivery:
        handle = self._handle
        return await run_async(handle.read(read, timeout), handle.engine.does_io, handle.give_back_unseen)

    async def write(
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
        """See `Buffer.write`. A cancelled write is taken back, unless it has just been stored."""
        handle, options = (
            self._handle,
            WriteOptions(version, episode, priority, group, group_size, key, timeout, attempt),
        )
        if not handle.hooks and (ids := handle.engine.stage(data, options)) is not None:
            return ids
        return await run_async(
            handle.write(handle.prepare(data, options), key, timeout), handle.engine.does_io
        )

    def reserve(self, n: int, *, timeout: float | None = None) -> Pending[AsyncReservation]:
        """See `Buffer.reserve`; use it with `await` or `async with`."""

        async def reserved() -> AsyncReservation:
            steps, does_io = hold_room(self._handle, n, timeout), self._handle.engine.does_io
            return AsyncReservation(await run_async(steps, does_io, HeldRoom.release))

        return Pending(reserved())

    async def acquire(self) -> int:
        """See `Buffer.acquire`."""
        return await self._call(self._handle.engine.change_writers, +1)

    async def release(self) -> int:
        """See `Buffer.release`."""
        return await self._call(self._handle.engine.change_writers, -1)

    def writer(self, *, max_records: int = 256, max_age: float = 0.1) -> AsyncBatchWriter:
        """See `Buffer.writer`."""
        return AsyncBatchWriter(self._handle, max_records, max_age)

    async def sample(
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
        """See `Buffer.sample`."""
        read = make_read(
            self._handle.hooks,
            n,
            strategy,
            unit,
            min_version,
            seed=seed,
            fields=fields,
            where=where,
            distinct=distinct,
        )
        return (await self._read(read, timeout)).batch

    async def scan(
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
    ) -> AsyncIterator[Batch]:
        """See `Buffer.scan`; use it with `async for`."""
        batches = Buffer(self._handle).scan(
            batch_size,
            shuffle=shuffle,
            epochs=epochs,
            offset=offset,
            shard=shard,
            drop_last=drop_last,
            seed=seed,
            fields=fields,
            where=where,
            unit=unit,
            after=after,
        )
        while (batch := await self._call(lambda: next(batches, None))) is not None:
            yield batch

    async def update_priorities(self, ids: Any, priorities: Any) -> None:
        """See `Buffer.update_priorities`."""
        await self._call(self._handle.update_priorities, ids, priorities)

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
    ) -> Pending[AsyncLease]:
        """See `Buffer.lease`; use it with `await` or `async with`."""

        async def leased() -> AsyncLease:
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
            return AsyncLease(handle, await self._read(read, timeout))

        return Pending(leased())

    async def take(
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
        """See `Buffer.take`."""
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
        while True:
            delivery = await self._read(read, timeout)
            # On the loop's own thread: a cancellation between the ack and the return would lose the batch.
            if self._handle.ack_taken(delivery):
                return delivery.batch

    async def ack(self, *leases: AsyncLease) -> None:
        """See `Buffer.ack`."""
        await self._call(self._handle.ack, deliveries_of(leases))

    async def get(self, ids: Any, fields: FieldNames = None) -> Batch:
        """See `Buffer.get`."""
        return await self._call(self._handle.get, ids, fields)

    async def update(self, ids: Any, columns: NewValues) -> int:
        """See `Buffer.update`."""
        return await self._call(self._handle.update, ids, columns)

    def view(self, *, fields: FieldNames = None, where: Conditions = None) -> Reader:
        """See `Buffer.view`. Like every `Reader` it blocks, so it is for threads and trainers."""
        return View(Buffer(self._handle), fields, where)

    async def mark(self, name: str, subscription: str = "default") -> None:
        """See `Buffer.mark`."""
        await self._execute(mark_command(name, subscription))

    async def unmark(self, name: str) -> bool:
        """See `Buffer.unmark`."""
        return await self._execute(commands.Unmark(mark_name(name)))

    async def rewind(
        self, name: str | None = None, subscription: str = "default", max_version: int | None = None
    ) -> int:
        """See `Buffer.rewind`."""
        return await self._execute(rewind_command(name, subscription, max_version))

    async def delete(self, ids: Any) -> int:
        """See `Buffer.delete`."""
        return await self._execute(commands.Delete(record_ids(ids)))

    async def clear(self) -> int:
        """See `Buffer.clear`."""
        return await self._call(Buffer(self._handle).clear)

    async def summary(self, field: str, *, where: Conditions = None) -> dict[str, Any]:
        """See `Buffer.summary`."""
        return await self._call(lambda: Buffer(self._handle).summary(field, where=where))

    async def set_aside(self, reason: str | None = None, *, fields: FieldNames = None) -> Batch:
        """See `Buffer.set_aside`."""
        return await self._call(self._handle.set_aside, reason, fields)

    async def requeue(self, ids: Any) -> int:
        """See `Buffer.requeue`."""
        return await self._execute(commands.Requeue(record_ids(ids)))

    async def size(self) -> int:
        """The number of stored records, leased ones included."""
        return await self._execute(commands.Size())

    async def stats(self) -> dict[str, Any]:
        """See `Buffer.stats`."""
        return await self._execute(commands.Stats())

    async def metrics(self, version: int | None = None) -> dict[str, float]:
        """See `Buffer.metrics`."""
        return await self._call(self._handle.metrics, version)

    async def reconfigure(self, **settings: Any) -> None:
        """See `Buffer.reconfigure`."""
        await self._execute(commands.Reconfigure(checked(settings)))

    async def compact(self) -> None:
        """See `Buffer.compact`."""
        await self._execute(commands.Compact())

    async def snapshot(self, path: PathLike) -> None:
        """See `Buffer.snapshot`."""
        await self._execute(commands.SaveSnapshot(full_path(path)))

    async def destroy(self) -> None:
        """See `Buffer.destroy`."""
        await call(True, self._handle.engine.destroy)

    async def close(self) -> None:
        """See `Buffer.close`."""
        await call(True, self._handle.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<AsyncBuffer {self._handle}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (type(self), self._handle.config_for_another("pickled"))
