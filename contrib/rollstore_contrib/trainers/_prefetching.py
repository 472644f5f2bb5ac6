"""The iterator behind `prefetch`, whichever library the batches are for."""

import atexit
import contextlib
import inspect
import math
import numbers
import os
import queue
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np

from rollstore import (
    Batch,
    ConfigError,
    EndOfStream,
    Lease,
    Queue,
    Reader,
    RollstoreError,
    WaitTimeoutError,
)
from rollstore.plugins import gather_into
from rollstore_contrib.trainers._pace import Pace
from rollstore_contrib.trainers._routes import Route

_AHEAD = 2  # batches
_SECONDS_BETWEEN_STOP_CHECKS = 0.1
_OF_ANY_READ = ("strategy", "unit", "fields", "where", "min_version", "timeout")


class _Item(NamedTuple):
    batch: Batch
    lease: Lease | None
    receipt: Any  # from `Route.send`, or None if it was not sent that way


class _Source:
    """Reads batches and puts them on the device. One thread uses it at a time."""

    def __init__(self, reader: Any, n: int, route: Route, leases: bool, read: dict[str, Any]) -> None:
        self._reader, self._n, self._route, self._leases, self._read = reader, n, route, leases, read
        self._seeds = None if read.get("seed") is None else np.random.default_rng(read["seed"])
        self._draw_seed()
        self.is_large = True  # until a read has gathered no large column
        helpers = min(os.cpu_count() or 1, 4) - 1
        self._threads = ThreadPoolExecutor(helpers, "rollstore-gather") if helpers else None

    def _draw_seed(self) -> None:
        if self._seeds is not None:
            self._read["seed"] = int(self._seeds.integers(2**62))

    def _allocate(self, nbytes: int) -> np.ndarray:
        self.is_large = True
        return self._route.allocate(nbytes)

    @property
    def is_plain(self) -> bool:
        return not (self.is_large or self._leases or self._seeds)

    def plain(self, timeout: float | None) -> Batch:
        """`direct` in the fewest steps, where `is_plain` holds."""
        return self._route.place(self._reader.sample(self._n, timeout=timeout, **self._read))

    def direct(self, timeout: float | None) -> _Item:
        """On the consumer's own stream, and without pinned memory."""
        return self._next(timeout, aside=False)

    def aside(self, timeout: float | None) -> _Item:
        """Beside the device's other work."""
        with self._route.aside():
            if not self.is_large:
                return self._next(timeout, aside=True)
            self.is_large = False
            try:
                with gather_into(self._allocate, self._threads):
                    return self._next(timeout, aside=True)
            except BaseException:
                self.is_large = True
                raise

    def _next(self, timeout: float | None, aside: bool) -> _Item:
        lease = self._reader.lease(self._n, timeout=timeout, **self._read) if self._leases else None
        try:
            batch = lease.batch if lease else self._reader.sample(self._n, timeout=timeout, **self._read)
            if self._seeds is not None:
                self._draw_seed()
            batch, receipt = self._route.send(batch) if aside else (self._route.place(batch), None)
            return _Item(batch, lease, receipt)
        except BaseException:
            _give_back(lease)
            raise

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown()
        self._route.close()


def _give_back(lease: Lease | None) -> None:
    if lease is not None:
        with contextlib.suppress(RollstoreError):  # it is lost or its buffer is closed, which does the same
            lease.requeue()


class _Worker:
    """A thread that reads ahead. It gives items, then perhaps an error, and last None."""

    def __init__(self, source: _Source) -> None:
        self.results: queue.SimpleQueue[_Item | BaseException | None] = queue.SimpleQueue()
        self.room, self._stopping = threading.Semaphore(_AHEAD), False
        self.thread = threading.Thread(
            target=self._run, args=[source], name="rollstore-prefetch", daemon=True
        )
        self.thread.start()

    def _run(self, source: _Source) -> None:
        try:
            while self.room.acquire() and not self._stopping:
                try:
                    self.results.put(source.aside(_SECONDS_BETWEEN_STOP_CHECKS))
                except WaitTimeoutError:
                    self.room.release()
        except BaseException as error:
            self.results.put(error)
        finally:
            self.results.put(None)

    def stop(self) -> None:
        self._stopping = True
        self.room.release()


class _Feed:
    def __init__(self, source: _Source, route: Route, timeout: float | None, leases: bool) -> None:
        self._source, self._route, self._timeout, self._leases = source, route, timeout, leases
        self._pace, self._last_time = Pace(), perf_counter()
        self._worker: _Worker | None = None
        self._in_hand: Lease | None = None
        self._closed, self._process = False, os.getpid()
        self._plain_turns = 0

    def next(self) -> Batch:
        if self._closed:
            raise StopIteration
        if self._plain_turns:
            self._plain_turns -= 1
            return self._source.plain(self._timeout)
        if self._in_hand is not None:
            self._route.wait_for_step()
            with self._in_hand:
                self._in_hand = None
        asked = perf_counter()
        try:
            batch, self._in_hand, receipt = self._item()
        except EndOfStream:
            if not self._leases:
                raise
            self.close()
            raise StopIteration from None
        if receipt is not None:
            self._route.receive(batch, receipt)
        now = perf_counter()
        self._pace.count(now - asked, now - self._last_time)
        self._last_time = now
        if self._worker is None and self._source.is_plain:
            self._plain_turns = self._pace.untimed_turns()
        return batch

    def _item(self) -> _Item:
        source, timeout = self._source, self._timeout
        if self._pace.ahead and self._worker is None:
            self._worker = _Worker(source)
        while (worker := self._worker) is not None:
            if not self._pace.ahead:
                worker.stop()
            try:
                result = worker.results.get(timeout=None if timeout == math.inf else timeout)
            except queue.Empty:
                worker.stop()
                result, timeout = worker.results.get(), 0  # a last read below says what is missing
            if isinstance(result, _Item):
                worker.room.release()
                return result
            self._worker = None
            worker.thread.join()
            if result is not None:
                raise result
        try:
            return source.aside(timeout) if source.is_large else source.direct(timeout)
        except WaitTimeoutError as error:
            if timeout == self._timeout:
                raise
            raise WaitTimeoutError(f"no batch came in {self._timeout:g} s. On a last try, {error}") from None

    def close(self, error: BaseException | None = None) -> None:
        if self._closed or os.getpid() != self._process:
            return
        self._closed, worker, in_hand = True, self._worker, self._in_hand
        self._worker = self._in_hand = None
        if in_hand is not None and error is not None:
            in_hand.__exit__(type(error), error, error.__traceback__)
        else:
            _give_back(in_hand)
        if worker is not None:
            worker.stop()
            while (result := worker.results.get()) is not None:
                _give_back(result.lease if isinstance(result, _Item) else None)
            worker.thread.join()
        self._source.close()

    def abandon(self) -> None:
        """The garbage collector may run in the worker, or while a thread holds the buffer's lock."""
        if self._worker is None and self._in_hand is None:
            self._closed = True
        else:
            threading.Thread(target=self.close, name="rollstore-prefetch-close").start()


class Prefetcher(Iterator[Batch]):
    """Stop it with `close` or `with`. One that is dropped stops by itself."""

    def __init__(self, reader: Any, n: int, route: Route, lease: bool, read: dict[str, Any]) -> None:
        leases = bool(lease) or "subscription" in read
        kind, call = (Queue, "lease") if leases else (Reader, "sample")
        if not isinstance(reader, kind) or inspect.iscoroutinefunction(getattr(reader, call)):
            raise ConfigError(
                f"prefetch needs a {kind.__name__} such as rollstore.open gives, not {type(reader).__name__}"
            )
        names = (*_OF_ANY_READ, *(("subscription", "budget") if leases else ("seed", "distinct")))
        for name in sorted(read.keys() - names):
            raise ConfigError(f"unknown argument {name!r}: prefetch gives {call} only {', '.join(names)}")
        if (seed := read.get("seed")) is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ConfigError(f"seed must be a whole number of at least 0, got {seed!r}")
        timeout = read.pop("timeout", None)
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
            raise ConfigError(f"timeout must be None or a number of seconds, got {timeout!r}")
        self._feed = _Feed(
            _Source(reader, n, route, leases, read),
            route,
            None if timeout is None else float(timeout),
            leases,
        )
        weakref.finalize(self, self._feed.abandon).atexit = False
        _open_feeds.add(self._feed)

    def __next__(self) -> Batch:
        return self._feed.next()

    def close(self) -> None:
        """Stop reading. Leases that are not acknowledged go back, also that of the last batch."""
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._feed.close(error)


_open_feeds: "weakref.WeakSet[_Feed]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread that is still inside a library's compiled code would abort the interpreter's exit."""
    for feed in list(_open_feeds):
        feed.close()
