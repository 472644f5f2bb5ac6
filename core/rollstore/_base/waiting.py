"""Wakes threads and coroutines when the buffer changes, and drives calls that wait."""

import asyncio
import contextlib
import functools
import queue
import time
from collections.abc import Callable, Generator
from typing import Any, Protocol, TypeVar

from rollstore._base import signals
from rollstore._base.errors import RollstoreError
from rollstore._base.logs import logger

T = TypeVar("T")
_FIRST_REPORT = 30.0


class Pause(Protocol):
    """Ends when it is worth trying again. Threads block on it and coroutines await it."""

    def block(self) -> None: ...

    async def wait(self) -> None: ...


Steps = Generator[Pause, None, T]
"""A call that may have to wait, written once for threads and coroutines. Closing it cancels the call."""


class Changes:
    """Counts the changes to a buffer, and wakes whoever waits for one.

    No wake-up is missed, even without a lock: `notify` counts before it looks for waiters, and a waiter
    adds itself before it reads the count.
    """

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
        self._changes, self._seen, self.seconds = changes, changes.count, max(seconds, 0)

    def _enlist(self, wake: Callable[[], None]) -> bool:
        with signals.deferred:
            self._changes.waiters.add(wake)
            self._changes.on_wait()
        return self._changes.count == self._seen

    def block(self) -> None:
        woken = queue.SimpleQueue[None]()  # an Event can keep its lock when Ctrl-C interrupts it
        wake = functools.partial(woken.put, None)
        try:
            if self._enlist(wake):
                woken.get(timeout=self.seconds)
        except queue.Empty:
            pass
        finally:
            self._changes.waiters.discard(wake)

    async def wait(self) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(event.set)

        timer = loop.call_later(self.seconds, event.set)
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

    def sleep(self, seconds: float, describe: Callable[[float], str]) -> UntilChange:
        return self.pause(_NO_CHANGES, seconds, describe)


_NO_CHANGES = Changes(lambda: None)


def run(steps: Steps[T], undo: Callable[[T], Any] | None = None) -> T:
    """Drive a call in this thread. Signal handlers run only while it pauses, and when it has ended.

    If a handler raises at the end, the caller never gets the result, so `undo` does.
    """
    results: list[T] = []
    try:
        while True:
            signals.defer()
            try:
                pause = next(steps)
            except StopIteration as done:
                results.append(done.value)
            finally:
                signals.resume()
            if results:
                return results[0]
            pause.block()
    except BaseException:
        with signals.deferred, contextlib.suppress(RollstoreError):  # must not replace the interruption
            steps.close()
            if results and undo is not None:
                undo(results[0])
        raise


async def finish(future: "asyncio.Future[Any]") -> asyncio.CancelledError | None:
    """Wait until it is done whatever happens, and return the cancellation that came meanwhile."""
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    return cancellation


async def call(
    in_thread: bool, action: Callable[..., T], *args: Any, undo: Callable[[T], Any] | None = None
) -> T:
    """Run to the end even if cancelled, since a thread cannot be stopped, and then undo the result."""
    if not in_thread:
        return action(*args)
    future = asyncio.get_running_loop().run_in_executor(None, action, *args)
    if (cancellation := await finish(future)) is None:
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
