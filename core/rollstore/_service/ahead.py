"""One round trip for each batch of a reader that loops: the reply to its `ack` brings its next lease.

That lease begins a moment before the reader asks for it. If the reader does not, it goes back unseen, as that
of an interrupted call does. Other clients wait for that outcome, so they do not meet it.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence

from rollstore._base import signals
from rollstore._base.errors import RollstoreError
from rollstore._engine.interface import Found
from rollstore._format.rules.deliveries import stale_rows
from rollstore._format.state.state import State
from rollstore._selection.read import Read
from rollstore._service.line import are_same
from rollstore._service.messages import Located

_LOOP_SECONDS = 0.025  # the most between an `ack` and the next lease of a loop
_LOOPS_SEEN = 2  # before the next is expected
_OUTCOME_SECONDS = 0.1  # by then, a lease that has not come back was used
_NOTICEABLE_SECONDS = 0.01
_PAUSE_SECONDS = 2.0  # without leases ahead, after another client had to wait noticeably


class ReadingLoop:
    """In the client: sees that it loops, and keeps the lease that came ahead."""

    def __init__(self, give_back_unseen: Callable[[int], None]) -> None:
        self._give_back_unseen = give_back_unseen
        self._lock = threading.RLock()
        self._read: Read | None = None
        self._lease: int | None = None
        self._loops = 0
        self._expected_until = -math.inf
        self._ahead: Found | Located | None = None
        self._is_watched = False

    def begin(self, read: Read) -> tuple[bool, Found | Located | None]:
        """Whether the read goes on with a loop, and its lease if that is here already."""
        with self._lock:
            if not (time.monotonic() < self._expected_until and are_same(read, self._read)):
                self.interrupt()
                self._loops = 0
                return False, None
            ahead, self._ahead, self._expected_until = self._ahead, None, -math.inf
            self._loops += 1
            return True, ahead

    def delivered(self, read: Read, lease: int | None) -> None:
        # Only the oldest records are the same now and a moment later, and only then is no random state used.
        if lease is not None and read.picker.oldest_first and read.varied is None:
            with self._lock:
                self.interrupt()  # another thread may have a loop of its own
                self._read, self._lease = read, lease

    def next_after(self, leases: Sequence[int]) -> Read | None:
        """The read that is expected to follow the acknowledgement of these leases."""
        is_expected = self._loops >= _LOOPS_SEEN and list(leases) == [self._lease]
        return self._read if is_expected and threading.main_thread().is_alive() else None

    def acknowledged(self, leases: Sequence[int], ahead: Found | Located | None) -> None:
        with self._lock:
            self.interrupt()
            self._ahead = ahead
            if list(leases) != [self._lease]:
                self.interrupt()
                return
            self._expected_until = time.monotonic() + _LOOP_SECONDS
            if ahead is not None and not self._is_watched:
                # No daemon, so a program that ends without `close` leaves no lease behind.
                threading.Thread(target=self._watch, name="rollstore-ahead", daemon=False).start()
                self._is_watched = True

    def interrupt(self) -> None:
        """The client does something else, which must find the buffer as it would be without a loop."""
        with signals.deferred, self._lock:
            ahead, self._ahead, self._expected_until = self._ahead, None, -math.inf
            if ahead is not None:
                with contextlib.suppress(RollstoreError):  # then the next join lets it go
                    self._give_back_unseen((ahead.found if isinstance(ahead, Located) else ahead).lease)

    def _watch(self) -> None:
        left = _LOOP_SECONDS
        while left > 0:
            time.sleep(left)
            with self._lock:
                if (left := self._expected_until - time.monotonic()) <= 0:
                    self._is_watched = False
                    self.interrupt()


class LeasesAhead:
    """In the server: the leases that were given ahead, and may yet come back unseen."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[str | None, float]] = {}  # by handle: the subscription, and until when
        self._paused_until = -math.inf

    def allow(self, read: Read, state: State) -> bool:
        """Only if the lease leaves no trace when it comes back, or when its client dies."""
        settings, subscription = state.settings, state.records.subscriptions.get(read.subscription or "")
        if subscription is None or time.monotonic() < self._paused_until:
            return False
        if settings.max_deliveries or settings.max_uses or settings.on_full == "evict":
            return False
        return read.min_version is None or not len(stale_rows(state.records, subscription, read.min_version))

    def given(self, handle: int, read: Read) -> None:
        self._open[handle] = (read.subscription, time.monotonic() + _OUTCOME_SECONDS)

    def settled(self, handle: int) -> None:
        self._open.pop(handle, None)

    async def outcome(self, handle: int, subscription: str | None = None) -> None:
        """Wait until those that other clients have now, of one subscription or of any, are used or back."""
        if not self._open:
            return
        began = time.monotonic()
        self._open = {other: each for other, each in self._open.items() if each[1] > began}
        for other, each in list(self._open.items()):
            if other != handle and subscription in (None, each[0]):
                while self._open.get(other) is each and (now := time.monotonic()) < each[1]:
                    if now - began > _NOTICEABLE_SECONDS:
                        self._paused_until = now + _PAUSE_SECONDS
                    await asyncio.sleep(0.001)
