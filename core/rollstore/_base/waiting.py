"""Wakes threads and coroutines when the buffer changes, and drives calls that wait."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from rollstore._base.errors import RollstoreError
from rollstore._engine.interface import Steps, T

logger = logging.getLogger("rollstore")
_FIRST_REPORT = 30.0


class Changes:
    """Needs no lock: `notify` counts, then looks for waiters; a waiter enlists, then reads the count."""

    def __init__(self, on_wait: Callable[[], None]) -> None:
        self.count = 0
        self.waiters: set[Callable[[], None]] = set()
        self.on_wait = on_wait

    def notify(self) -> None:
        self.count += 1
        if self.waiters:
            for wake in self.waiters.copy():
                self.waiters.discard(wake)
                wake()


class UntilChange:
    def __init__(self, changes: Changes, seconds: float) -> None:
        self._changes, self._seen, self._seconds = changes, changes.count, max(seconds, 0)

    def _enlist(self, wake: Callable[[], None]) -> bool:
        self._changes.waiters.add(wake)
        self._changes.on_wait()
        return self._changes.count == self._seen

    def block(self) -> None:
        event = threading.Event()
        try:
            if self._enlist(event.set):
                event.wait(self._seconds)
        finally:
            self._changes.waiters.discard(event.set)

    async def wait(self) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(event.set)

        timer = loop.call_later(self._seconds, event.set)
        try:
            if self._enlist(wake):
                await event.wait()
        finally:
            timer.cancel()
            self._changes.waiters.discard(wake)


class Deadline:
    """The time that one call may wait. A long wait is logged, at doubling intervals."""

    __slots__ = ("_next_report", "_start", "timeout")

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._start = time.monotonic()
        self._next_report = _FIRST_REPORT

    @property
    def waited(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return max(self.timeout - self.waited, 0)

    def pause(self, changes: Changes, most: float, describe: Callable[[float], str]) -> UntilChange:
        waited = self.waited
        if waited >= self._next_report:
            logger.warning("Still waiting: %s", describe(round(waited)))
            self._next_report = 2 * waited
        return UntilChange(changes, min(most, self.timeout - waited, self._next_report - waited))


def run(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps).block()
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    except BaseException:
        steps.close()
        raise


async def call(
    in_thread: bool, action: Callable[..., T], *args: Any, undo: Callable[[T], Any] | None = None
) -> T:
    """Run to the end even if cancelled, since a thread cannot be stopped, and then undo the result."""
    if not in_thread:
        return action(*args)
    future = asyncio.get_running_loop().run_in_executor(None, action, *args)
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is None:
        return future.result()
    if future.exception() is None and undo is not None:
        with contextlib.suppress(RollstoreError):  # must not replace the cancellation
            await call(True, undo, future.result())
    raise cancellation


async def run_async(steps: Steps[T], in_thread: bool, undo: Callable[[T], Any] | None = None) -> T:
    def advance() -> tuple[bool, Any]:
        try:
            return False, next(steps)
        except StopIteration as done:
            return True, done.value

    def undo_step(step: tuple[bool, Any]) -> None:
        if step[0] and undo is not None:
            undo(step[1])

    try:
        while True:
            finished, value = await call(in_thread, advance, undo=undo_step)
            if finished:
                return value  # type: ignore[no-any-return]
            await value.wait()
    except asyncio.CancelledError:
        with contextlib.suppress(RollstoreError):
            await call(in_thread, steps.close)
        raise
