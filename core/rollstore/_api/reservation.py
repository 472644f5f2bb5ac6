"""Room that a writer holds while it makes its records."""

import contextlib
import threading
from typing import Any, Self

import numpy as np

from rollstore._api.handle import Handle
from rollstore._base import signals
from rollstore._base.arguments import seconds_to_wait, whole_number
from rollstore._base.errors import ConfigError, FullError, RollstoreError
from rollstore._base.waiting import Steps, call, run, run_async
from rollstore._batches.intake import WriteOptions
from rollstore._batches.per_record import plain_key
from rollstore._engine import reserving


class HeldRoom:
    """What the blocking and the awaiting reservation share."""

    def __init__(self, handle: Handle, name: int, count: int) -> None:
        self._handle, self.engine, self._name = handle, handle.engine, name
        self.left, self._released = count, False
        self._keys: set[int | str] = set()
        self._lock = threading.Lock()

    def write(self, data: Any, options: WriteOptions) -> Steps[np.ndarray]:
        if self._handle.engine is not self.engine:
            raise ConfigError("reserved room can be used only in the process that reserved it")
        prepared = self._handle.prepare(data, options)
        prepared.batch.meta.reservation, count = self._name, len(prepared.batch)
        key = None if options.key is None or not count else plain_key("key", options.key)
        with self._lock:
            if key in self._keys:  # a repeat, as after Ctrl-C, has had its room
                count = 0
            # Waiting for more room while holding some could leave all writers waiting for each other.
            if count > self.left:
                reason = "was released" if self._released else f"has room left for {self.left:,}"
                raise FullError(
                    f"{count:,} records do not fit: the reservation {reason}. Nothing was written."
                )
            self.left -= count
        try:
            ids = yield from self._handle.write(prepared, options.key, options.timeout)
        except BaseException:
            with self._lock:
                self.left += 0 if self._released else count
            raise
        if key is not None:
            self._keys.add(key)
        return ids

    def release(self) -> None:
        with signals.deferred:
            with self._lock:
                was_held, self._released, self.left = not self._released, True, 0
            if was_held and self._handle.engine is self.engine:
                # If it fails, the room is back already, or returns with the handle's next heartbeat.
                with contextlib.suppress(RollstoreError):
                    self.engine.give_back(self._name, "unseen", 0)


def hold_room(handle: Handle, n: Any, timeout: Any) -> Steps[HeldRoom]:
    count = whole_number("n", n)
    name = yield from reserving.reserve(handle.engine, count, seconds_to_wait(timeout))
    return HeldRoom(handle, name, count)


class Reservation:
    """Room for some records, from `Buffer.reserve`. What is left of it returns at the end of `with`."""

    def __init__(self, room: HeldRoom) -> None:
        self._room = room

    @property
    def left(self) -> int:
        """How many more records it can take."""
        return self._room.left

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
        """Like `Buffer.write`, but it does not wait for `capacity`. More than is `left` is a FullError."""
        options = WriteOptions(version, episode, priority, group, group_size, key, timeout, attempt)
        return run(self._room.write(data, options))

    def release(self) -> None:
        """Give back the room that is left."""
        self._room.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class AsyncReservation:
    """A `Reservation` for coroutines."""

    def __init__(self, room: HeldRoom) -> None:
        self._room = room

    @property
    def left(self) -> int:
        """See `Reservation.left`."""
        return self._room.left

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
        """See `Reservation.write`."""
        options = WriteOptions(version, episode, priority, group, group_size, key, timeout, attempt)
        return await run_async(self._room.write(data, options), self._room.engine.does_io)

    async def release(self) -> None:
        """See `Reservation.release`."""
        await call(self._room.engine.does_io, self._room.release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()
