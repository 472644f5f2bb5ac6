"""The calls that wait in a server, in the order in which they began."""

import asyncio
import bisect
import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollstore._base.errors import RollstoreError
from rollstore._base.waiting import Changes
from rollstore._engine.replica import Replica
from rollstore._engine.session import Session
from rollstore._selection.read import Read

TURN_SECONDS = 0.1
_POLL_SECONDS = 0.02  # for the entries of handles that reach the storage without this server


@dataclass(eq=False)
class _Waiter:
    since: float
    session: Session
    check: Callable[[], Any]
    read: Read | None
    kind: object  # the same for equal reads
    result: "asyncio.Future[Any]"


class _NotedChanges(Changes):
    def __init__(self, old: Changes, on_change: Callable[[], None]) -> None:
        super().__init__(old.on_wait)
        self._on_change = on_change

    def notify(self) -> None:
        super().notify()
        self._on_change()


def are_same(first: Read, second: Read | None) -> bool:
    with contextlib.suppress(ValueError):  # a strategy or a unit may hold arrays
        return first == second
    return False


class Line:
    """After a change it goes through the waiters once. Where a read must go on waiting, the equal ones behind
    it are not even tried, so the cost of a change hardly grows with their number.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica, self._loop, self._thread = replica, asyncio.get_running_loop(), threading.get_ident()
        replica.changes = _NotedChanges(replica.changes, self.look_soon)
        self._waiters: list[_Waiter] = []
        self._kinds: list[Read] = []
        self._is_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self.turns: dict[int, tuple[Read, float]] = {}
        """Readers that were told that their units are there, with the time until which those are kept."""

    def promised(self, subscription: str | None) -> int:
        """Units that are kept for readers who are about to ask again."""
        now = time.monotonic()
        self.turns = {handle: turn for handle, turn in self.turns.items() if turn[1] > now}
        return sum(read.n for read, _ in self.turns.values() if read.subscription == subscription)

    def has_others_for(self, read: Read) -> bool:
        """Whether a new lease would overtake some."""
        if not read.leasing:
            return False
        if any(kind.subscription == read.subscription for kind in self._kinds):
            return True
        return bool(self.turns and self.promised(read.subscription))

    async def wait(
        self, session: Session, check: Callable[[], Any], seconds: float, waited: float, read: Read | None
    ) -> Any:
        """The first result of `check` that is not None, or else None after some seconds."""
        kind = None if read is None else next((each for each in self._kinds if are_same(each, read)), read)
        if read is not None and kind is read:
            self._kinds.append(read)
        waiter = _Waiter(time.monotonic() - waited, session, check, read, kind, self._loop.create_future())
        bisect.insort(self._waiters, waiter, key=lambda each: each.since)
        timer = self._loop.call_later(seconds, self._give_up, waiter)
        self._look_later()
        try:
            return await waiter.result
        finally:
            timer.cancel()

    def _give_up(self, waiter: _Waiter) -> None:
        if not waiter.result.done():
            waiter.result.set_result(None)
            self._drop_finished()

    def _drop_finished(self) -> None:
        self._waiters = [waiter for waiter in self._waiters if not waiter.result.done()]
        kinds = {id(waiter.kind) for waiter in self._waiters}
        self._kinds = [kind for kind in self._kinds if id(kind) in kinds]

    def look_soon(self, even_if_empty: bool = False) -> None:
        """Any thread may call it."""
        if threading.get_ident() != self._thread:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.look_soon)
        elif not self._is_due and (self._waiters or even_if_empty):
            self._is_due = True
            self._loop.call_soon(self._look)

    def _look(self) -> None:
        self._is_due, blocked, finished = False, set(), False
        for waiter in self._waiters:
            if id(waiter.kind) in blocked:
                continue
            if not waiter.result.done():
                try:
                    if (result := waiter.check()) is not None:
                        waiter.result.set_result(result)
                except Exception as error:
                    waiter.result.set_exception(error)
            if waiter.result.done():
                finished = True
            elif waiter.read is not None and self._replica.state.stream.status == "open":
                blocked.add(id(waiter.kind))  # at the end, what a reader is told depends on its own leases
        if finished:
            self._drop_finished()
        self._look_later()

    def _look_later(self) -> None:
        if not self._waiters:
            return
        timers = self._replica.timers
        seconds = min(timers.next_check - timers.clock(), _POLL_SECONDS if self._replica.does_io else 60)
        seconds = max(min(seconds, TURN_SECONDS) if self.turns else seconds, 0.001)
        if time.monotonic() + seconds < self._timer_at - 0.001:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = time.monotonic() + seconds
            self._timer = self._loop.call_later(seconds, self._catch_up)

    def _catch_up(self) -> None:
        self._timer_at = math.inf
        if self._waiters:
            try:
                with (session := self._waiters[0].session):
                    session.catch_up()
            except RollstoreError as error:
                self._fail(error, session)
            if self.turns:
                self.promised(None)  # forgets those whose time is up
                self.look_soon()
            self._look_later()

    def _fail(self, error: RollstoreError, session: Session) -> None:
        for waiter in self._waiters:
            if not waiter.result.done() and (waiter.session is session or not session.closed):
                waiter.result.set_exception(error)
        self._drop_finished()
