"""Joins small writes into larger ones."""

import asyncio
import contextlib
import itertools
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Generator
from typing import Any, Self

import numpy as np

from rollstore._api.handle import Handle, Prepared
from rollstore._base.arguments import real_number, seconds_to_wait, whole_number
from rollstore._base.errors import (
    EndedError,
    FullError,
    RecordError,
    RollstoreError,
    TooLargeError,
    WaitTimeoutError,
)
from rollstore._base.waiting import Deadline, call, logger, run, run_async
from rollstore._batches.batch import Batch
from rollstore._engine.interface import Steps

_MAX_BYTES = 4 << 20
_HOPELESS = (RecordError, TooLargeError)


class _Backlog:
    """Writes that wait to be joined. The caller makes one call at a time."""

    def __init__(self, handle: Handle, max_records: int, max_age: float) -> None:
        self.handle = handle
        self._max_records, self._max_age = (
            whole_number("max_records", max_records),
            real_number("max_age", max_age),
        )
        self._writes: deque[Prepared] = deque()
        self._records = self._bytes = 0
        self._closed_groups: set[Any] = set()
        self._due = 0.0
        self._failure: RollstoreError | None = None
        self._in_doubt: tuple[int, int] | None = None  # how many writes were sent, and their key
        self.active = False

    def write(self, data: Any, metadata: tuple[Any, ...], key: Any, timeout: float | None) -> Steps[None]:
        if not self.active:
            raise RollstoreError("a writer works only inside its `with` block")
        batch, sizes = self.handle.prepare(data, *metadata)
        count, size = len(batch), int(np.broadcast_to(sizes, len(batch)).sum())
        # A group without a size is complete after its write, so two with one key must not be joined.
        groups = set(batch.groups[batch.group_sizes == 0]) - {None} if "groups" in batch._meta else set()
        settings = self.handle.engine.settings
        too_large = count > (settings.capacity or math.inf) or size > (settings.max_bytes or math.inf)
        alone = key is not None or too_large or count >= self._max_records or size >= _MAX_BYTES
        overflows = self._records + count > self._max_records or self._bytes + size > _MAX_BYTES
        if alone or overflows or self._failure or groups & self._closed_groups:
            yield from self.flush(timeout)
        if alone:
            yield from self.handle.write(Prepared(batch, sizes), key, timeout)
        elif count:
            if not self._writes:
                self._due = time.monotonic() + self._max_age
            self._writes.append(Prepared(batch._copy(), sizes))
            self._records, self._bytes = self._records + count, self._bytes + size
            self._closed_groups |= groups
            if self._records == self._max_records or not self._max_age:
                yield from self.flush_if_possible()

    def flush(self, timeout: float | None) -> Steps[None]:
        if failure := self._failure:
            self._failure = None
            raise failure
        deadline = Deadline(seconds_to_wait(timeout))
        if len(self._writes) > 1:
            # If they do not fit together they go one by one, so joining never blocks what could go on.
            with contextlib.suppress(FullError, WaitTimeoutError, RecordError):
                yield from self._send(len(self._writes), 0)
        while self._writes:
            try:
                yield from self._send(1, deadline.left)
            except _HOPELESS:
                self._writes.popleft()  # it can never be stored, and must not hold up the others
                raise
        self._records, self._bytes, self._closed_groups = 0, 0, set()

    def _send(self, count: int, timeout: float) -> Steps[None]:
        """After a cancellation or a BackendError they may have landed, so they go with the same key."""
        count, key = self._in_doubt = self._in_doubt or (count, secrets.randbits(63))
        try:
            yield from self.handle.write(_joined(list(itertools.islice(self._writes, count))), key, timeout)
        except (FullError, WaitTimeoutError, RecordError, EndedError):
            self._in_doubt = None
            raise
        self._in_doubt = None
        for _ in range(count):
            self._writes.popleft()

    def flush_if_possible(self) -> Steps[None]:
        """Never waits or raises: the records stay here, and the caller's next call meets the error."""
        try:
            yield from self.flush(0)
        except RollstoreError as error:
            self._due = time.monotonic() + max(self._max_age, 0.05)
            if isinstance(error, _HOPELESS):
                self._failure = error

    def flush_if_old(self) -> Steps[float]:
        """Returns the seconds until it should be called again."""
        if self._writes and time.monotonic() >= self._due:
            yield from self.flush_if_possible()
        return max(self._due - time.monotonic() if self._writes else self._max_age, 0.01)

    def finish(self, error: BaseException | None) -> Steps[None]:
        """After an interrupt or a cancellation it does not wait for room."""
        self.active = False
        interrupted, failure = error is not None and not isinstance(error, Exception), None
        try:
            while self._writes or self._failure:
                try:
                    yield from self.flush(0 if interrupted else None)
                except _HOPELESS as hopeless:
                    failure = failure or hopeless
            if failure:
                raise failure
        except RollstoreError as problem:
            if not interrupted:
                raise
            logger.warning("An interrupted writer left %d writes unstored: %s", len(self._writes), problem)
        finally:
            self.handle.engine.change_writers(-1)


def _joined(writes: list[Prepared]) -> Prepared:
    if len(writes) == 1:
        return writes[0]
    batches = [batch._with(batch._columns) for batch, _ in writes]
    if any("episodes" in batch._meta for batch in batches):
        for batch in batches:
            batch._meta.setdefault("episodes", np.full(len(batch), None))
    sizes = np.concatenate([np.broadcast_to(sizes, len(batch)) for batch, sizes in writes])
    return Prepared(Batch._join(batches), sizes[:1] if (sizes == sizes[0]).all() else sizes)


class BatchWriter:
    """Records are stored at `flush()`, when there are enough or they are old enough, and on exit.

    Until then they are only in this process. `write` checks them at once.
    """

    def __init__(self, handle: Handle, max_records: int, max_age: float) -> None:
        self._backlog = _Backlog(handle, max_records, max_age)
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._backlog.handle.engine.change_writers(+1)
        self._backlog.active = True
        self._stop = threading.Event()
        threading.Thread(
            target=self._flush_by_age, args=[self._stop], name="rollstore-writer", daemon=True
        ).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop.set()
        with self._lock:
            run(self._backlog.finish(error))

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
    ) -> None:
        """Like `Buffer.write`, but it returns no ids. If it raises, `data` was not accepted."""
        with self._lock:
            run(self._backlog.write(data, (priority, version, group, group_size, episode), key, timeout))

    def flush(self, timeout: float | None = None) -> None:
        """Store all that was written."""
        with self._lock:
            run(self._backlog.flush(timeout))

    def _flush_by_age(self, stop: threading.Event) -> None:
        pause = 0.0
        while not stop.wait(pause):
            with self._lock:
                pause = 0 if stop.is_set() else run(self._backlog.flush_if_old())


class AsyncBatchWriter:
    """A `BatchWriter` for coroutines. Use `async with`, or `await` it and later `close` it."""

    def __init__(self, handle: Handle, max_records: int, max_age: float) -> None:
        self._backlog = _Backlog(handle, max_records, max_age)
        self._lock = asyncio.Lock()

    async def _run(self, steps: Steps[Any]) -> Any:
        async with self._lock:
            return await run_async(steps, self._backlog.handle.engine.does_io)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not self._backlog.active:
            engine = self._backlog.handle.engine
            await call(engine.does_io, engine.change_writers, +1, undo=lambda _: engine.change_writers(-1))
            self._backlog.active = True
            self._timer = asyncio.create_task(self._flush_by_age())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._backlog.active:
            self._timer.cancel()
            await self._run(self._backlog.finish(error))

    async def close(self) -> None:
        """Store what is left and release the stream."""
        await self.__aexit__(None, None, None)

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
    ) -> None:
        """See `BatchWriter.write`."""
        await self._run(
            self._backlog.write(data, (priority, version, group, group_size, episode), key, timeout)
        )

    async def flush(self, timeout: float | None = None) -> None:
        """Store all that was written."""
        await self._run(self._backlog.flush(timeout))

    async def _flush_by_age(self) -> None:
        while True:
            await asyncio.sleep(await self._run(self._backlog.flush_if_old()))
