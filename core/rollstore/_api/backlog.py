"""The writes that a `writer()` has accepted but not yet stored."""

import contextlib
import itertools
import math
import os
import time
from collections import deque
from typing import Any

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
from rollstore._base.logs import logger
from rollstore._base.waiting import Deadline, Steps
from rollstore._batches.intake import WriteOptions
from rollstore._config.config import device_of
from rollstore._format.state.recent_keys import own_key
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import keep_for_current_stream, on_host
from rollstore._records.sizes import total_bytes
from rollstore._records.tensors import StreamOrder

_MAX_BYTES = 4 << 20
_MAX_BYTES_WITH_FRAMES = 32 << 20  # storage shares frames only within one write
_HOPELESS = (RecordError, TooLargeError)


class Backlog:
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
        self._attempts: dict[Any, int] = {}
        self._due = 0.0
        self._failure: RollstoreError | None = None
        self._in_doubt: tuple[int, str] | None = None  # how many writes were sent, and their key
        # The stream that sends a write need not be the one that fills its tensors.
        device = device_of(handle.config)
        self._order = None if device is None else StreamOrder(device)
        self.active = False
        self._process = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this process was forked inside the block. The waiting writes are then the parent's."""
        return self.active and self._process != os.getpid()

    def start(self) -> None:
        self.handle.engine.change_writers(+1)
        self.active, self._process = True, os.getpid()

    def write_through(self, data: Any, options: WriteOptions) -> Steps[np.ndarray]:
        """For a forked process, which may end without leaving the block."""
        return self.handle.write(self.handle.prepare(data, options), options.key, options.timeout)

    def write(self, data: Any, options: WriteOptions) -> Steps[None]:
        if not self.active:
            raise RollstoreError("a writer works only inside its `with` block")
        key, timeout, prepared = options.key, options.timeout, self.handle.prepare(data, options)
        batch, sizes, _ = prepared
        count, size = len(batch), total_bytes(sizes, len(batch))
        # A group without a size is complete after its write, so two with one key must not be joined.
        keys = batch.meta.groups
        groups = set() if keys is None else set(keys[batch.metadata("group_sizes") == 0]) - {None}
        # Nor two attempts under one key, or the later would replace a group that the earlier has completed.
        attempts = {} if keys is None else dict(zip(keys, batch.metadata("attempts").tolist(), strict=True))
        retried = any(self._attempts.get(group, attempt) != attempt for group, attempt in attempts.items())
        settings = self.handle.engine.settings
        too_large = count > (settings.capacity or math.inf) or size > (settings.max_bytes or math.inf)
        most_bytes = _MAX_BYTES_WITH_FRAMES if settings.frames else _MAX_BYTES
        alone = key is not None or too_large or count >= self._max_records or size >= most_bytes
        overflows = self._records + count > self._max_records or self._bytes + size > most_bytes
        if alone or overflows or self._failure or retried or groups & self._closed_groups:
            yield from self.flush(timeout)
        if alone:
            yield from self.handle.write(prepared, key, timeout)
            return
        prepared.accept()
        if count:
            if not self._writes:
                self._due = time.monotonic() + self._max_age
            if self._order:
                self._order.follow()
            else:
                batch.columns = on_host(batch.columns)
            self._writes.append(Prepared(batch.copy(), sizes))
            self._records, self._bytes = self._records + count, self._bytes + size
            self._closed_groups |= groups
            self._attempts |= attempts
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
        self._records, self._bytes, self._closed_groups, self._attempts = 0, 0, set(), {}

    def _send(self, count: int, timeout: float) -> Steps[None]:
        """After a cancellation or a BackendError they may have landed, so they go with the same key."""
        count, key = self._in_doubt = self._in_doubt or (count, own_key())
        writes = list(itertools.islice(self._writes, count))
        if self._order:
            self._order.follow()
            for write in writes:
                keep_for_current_stream(write.batch.columns)
        try:
            yield from self.handle.write(_joined(writes), key, timeout)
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
        except GeneratorExit:
            logger.warning("An interrupted writer left up to %d writes unstored", len(self._writes))
            raise
        finally:
            self.handle.engine.change_writers(-1)


def _joined(writes: list[Prepared]) -> Prepared:
    if len(writes) == 1:
        return writes[0]
    sizes = np.concatenate([np.broadcast_to(write.sizes, write.batch.length) for write in writes])
    return Prepared(
        ColumnSet.join([write.batch for write in writes]), sizes[:1] if (sizes == sizes[0]).all() else sizes
    )
