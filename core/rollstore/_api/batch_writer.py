"""Joins small writes into larger ones."""

import asyncio
import threading
from collections.abc import Generator
from typing import Any, Self

from rollstore._api.backlog import Backlog
from rollstore._api.handle import Handle
from rollstore._base import signals
from rollstore._base.errors import (
    RollstoreError,
)
from rollstore._base.waiting import Deadline, Steps, T, call, finish, run, run_async
from rollstore._batches.intake import WriteOptions

_SECONDS_BETWEEN_SIGNALS = 0.1


class BatchWriter:
    """Records are stored at `flush()`, when there are enough or they are old enough, and on exit.

    Until then they are only in this process. `write` checks them at once. In a process that was forked
    inside the block, each write is stored at once.
    """

    def __init__(self, handle: Handle, max_records: int, max_age: float) -> None:
        self._backlog = Backlog(handle, max_records, max_age)
        self._lock, self._lock_owner = threading.Lock(), 0
        self._stop = threading.Event()

    def _in_turn(self, steps: Steps[T]) -> Steps[T]:
        """The lock is taken inside the steps, so that a signal handler finds it free unless a write is
        waiting.
        """
        if self._lock_owner == threading.get_ident():
            raise RollstoreError("this writer is in the middle of the call that the signal interrupted")
        while not self._lock.acquire(timeout=_SECONDS_BETWEEN_SIGNALS):
            yield Deadline(0).sleep(0, str)
        self._lock_owner = threading.get_ident()
        try:
            return (yield from steps)
        finally:
            self._lock_owner = 0
            self._lock.release()

    def __enter__(self) -> Self:
        try:
            with signals.deferred:
                self._backlog.start()
                self._stop = threading.Event()
                threading.Thread(
                    target=self._flush_by_age, args=[self._stop], name="rollstore-writer", daemon=True
                ).start()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            run(self._finish(error))
        except BaseException as interruption:
            run(self._finish(interruption))
            raise

    def _finish(self, error: BaseException | None) -> Steps[None]:
        if self._backlog.active and not self._backlog.inherited:
            self._stop.set()
            yield from self._in_turn(self._backlog.finish(error))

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
    ) -> None:
        """Like `Buffer.write`, but it returns no ids. If it raises, `data` was not accepted."""
        backlog, options = (
            self._backlog,
            WriteOptions(version, episode, priority, group, group_size, key, timeout, attempt),
        )
        if backlog.inherited:
            run(backlog.write_through(data, options))
        else:
            run(self._in_turn(backlog.write(data, options)))

    def flush(self, timeout: float | None = None) -> None:
        """Store all that was written."""
        if not self._backlog.inherited:
            run(self._in_turn(self._backlog.flush(timeout)))

    def _flush_by_age(self, stop: threading.Event) -> None:
        pause = 0.0
        while not stop.wait(pause):
            with self._lock:
                pause = 0 if stop.is_set() else run(self._backlog.flush_if_old())


class AsyncBatchWriter:
    """A `BatchWriter` for coroutines. Use `async with`, or `await` it and later `close` it."""

    def __init__(self, handle: Handle, max_records: int, max_age: float) -> None:
        self._backlog = Backlog(handle, max_records, max_age)
        self._lock = asyncio.Lock()

    async def _run(self, steps: Steps[Any]) -> Any:
        async with self._lock:
            return await run_async(steps, self._backlog.handle.engine.does_io)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not self._backlog.active:
            backlog = self._backlog
            await call(backlog.handle.engine.does_io, backlog.start, undo=lambda _: run(backlog.finish(None)))
            self._timer = asyncio.create_task(self._flush_by_age())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._backlog.active or self._backlog.inherited:
            return
        self._timer.cancel()
        try:
            await self._run(self._backlog.finish(error))
        except asyncio.CancelledError as cancellation:
            if self._backlog.active:  # it came before the finishing had started
                await finish(asyncio.create_task(self._run(self._backlog.finish(cancellation))))
            raise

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
        attempt: Any = None,
    ) -> None:
        """See `BatchWriter.write`."""
        backlog, options = (
            self._backlog,
            WriteOptions(version, episode, priority, group, group_size, key, timeout, attempt),
        )
        if backlog.inherited:
            await run_async(backlog.write_through(data, options), backlog.handle.engine.does_io)
        else:
            await self._run(backlog.write(data, options))

    async def flush(self, timeout: float | None = None) -> None:
        """Store all that was written."""
        if not self._backlog.inherited:
            await self._run(self._backlog.flush(timeout))

    async def _flush_by_age(self) -> None:
        while not self._backlog.inherited:
            await asyncio.sleep(await self._run(self._backlog.flush_if_old()))
