"""One handle's identity in the log: it numbers the entries and keeps what the handle holds alive."""

import contextlib
import functools
import secrets
import threading
import time
import weakref
from collections.abc import Callable

from rollstore._base import signals
from rollstore._base.errors import ConfigError, ReplacedError, RollstoreError
from rollstore._base.logs import logger
from rollstore._base.waiting import Deadline, UntilChange
from rollstore._engine.replica import Replica
from rollstore._format import entries
from rollstore._format.headers import Header
from rollstore._format.state.state import HandleState, Outcome, Refusal
from rollstore._records.column_set import ColumnSet


def warn_of_expiry(name: str) -> None:
    logger.warning(
        "This handle of %r was silent for lease_seconds, so another declared it dead, or `rollstore release` "
        "did. Its leases are delivered again, and it is no writer until its next heartbeat.",
        name,
    )


class Session:
    """`with session:` takes the replica's lock for one step of a call, and holds signals back meanwhile."""

    def __init__(
        self, replica: Replica, heartbeats: bool, handle: int | None = None, label: str = ""
    ) -> None:
        self.replica = replica
        self.name = replica.backend.name
        self.handle = secrets.randbits(63) if handle is None else handle
        self.label = replica.labels[self.handle] = label
        self.sequence = self.on_record.sequence
        self.writers = self.on_record.writers
        self.leases = set(self.on_record.leases)
        self.parked: set[int] = set()
        self.closed = False
        self._silent_up_to = 0  # a handle that only looks must not append even to say goodbye
        self._in_doubt = False  # an append failed, but may have landed
        self._heartbeats = heartbeats
        self._heart: threading.Thread | None = None
        self._stop = threading.Event()
        self._last_beat = 0.0
        replica.on_expiry[self.handle] = functools.partial(warn_of_expiry, self.name)

    def __enter__(self) -> None:
        replica = self.replica
        signals.defer()
        try:
            replica.lock.acquire()
        except BaseException:
            signals.resume()
            raise
        try:
            if self.closed:
                raise RollstoreError(f"{self.name!r} is closed")
            if replica.flush_stage is not None:
                replica.flush_stage()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.replica.lock.release()
        signals.resume()

    @property
    def on_record(self) -> HandleState:
        """What the log says about this handle."""
        return self.replica.state.handles.get(self.handle) or HandleState()

    def header(self, entry: entries.Entry, at: float = 0) -> Header:
        self.sequence += 1
        known = self.replica.state.handles.get(self.handle)
        label = "" if known is not None and known.label else self.label
        oldest_open = min(self.parked) if self.parked else self.sequence
        return Header(self.handle, self.sequence, oldest_open, entry, at or time.time(), label)

    def _append(self, entry: entries.Entry, batch: ColumnSet | None, at: float = 0) -> Outcome:
        replica = self.replica
        entry, chunks = (entry, []) if batch is None else replica.payloads.put(entry, batch)
        while (outcome := replica.append(self.header(entry, at), chunks)) is Refusal.OUTDATED:
            pass  # another handle upgraded the buffer first
        return outcome

    def commit(
        self, entry: entries.Entry, batch: ColumnSet | None = None, at: float = 0
    ) -> tuple[int, Outcome]:
        """Append an entry, with the records that it brings. Returns its sequence and its outcome.

        `at` is when it happened, if that was before now.
        """
        sequence = None
        try:
            outcome = self._append(entry, batch, at)
            sequence = self.sequence
            if outcome == Refusal.PARKED:  # before the next header, which says what this handle waits for
                self.parked.add(sequence)
                self.keep_alive()
            self.replica.tidy(self.header, entry)
        except BaseException:
            self.parked -= {sequence}
            self._in_doubt = True
            self.keep_alive()
            raise
        return sequence, outcome

    def count(self, entry: entries.Entry, batch: ColumnSet | None = None) -> int:
        """Commit an entry whose outcome is a count, or a `Refusal`."""
        outcome = self.commit(entry, batch)[1]
        assert isinstance(outcome, int)
        return outcome

    def timers_are_due(self) -> bool:
        return self.replica.timers.clock() >= self.replica.timers.next_check

    def run_timers(self) -> None:
        timers = self.replica.timers
        while timers.clock() >= timers.next_check:
            self.replica.sync()
            try:
                for entry in timers.due(self.replica.state, self.handle):
                    self.commit(entry)
            except ConfigError:  # the storage is read-only, which must not stop a sample
                timers.next_check = timers.clock() + self.replica.state.settings.lease_seconds

    def catch_up(self) -> None:
        self.replica.sync()
        self.run_timers()

    def pause(self, deadline: Deadline, describe: Callable[[float], str]) -> UntilChange:
        timers = self.replica.timers
        return deadline.pause(self.replica.changes, timers.next_check - timers.clock(), describe)

    def beat(self) -> None:
        self.commit(entries.Heartbeat(self.writers, sorted(self.leases), sorted(self.parked)))
        self._in_doubt, self._last_beat = False, self.replica.timers.clock()

    def end_overdue_leases(self) -> None:
        """With each heartbeat, since no other handle may be watching a holder that hangs."""
        if self.leases and self.replica.state.settings.max_lease_seconds:
            self.run_timers()

    def register_again(self) -> None:
        """A writer that was paused for too long has been expired, but is still a writer."""
        if self.writers and self.on_record.writers != self.writers:
            self.beat()

    def resume(self, sequence: int, writers: int | None, leases: frozenset[int]) -> None:
        """Go on from what a client of a server knows, with entries that come after all of its earlier
        ones.
        """
        self.sequence = max(self.sequence, sequence)
        self.writers, self.leases = self.on_record.writers if writers is None else writers, set(leases)

    def only_looks(self) -> None:
        """What it has appended so far is no reason to append a goodbye."""
        self._silent_up_to = self.sequence

    def close(self, quietly: bool = False) -> None:
        self.closed = True
        self._stop.set()
        try:
            if self.sequence > self._silent_up_to and not quietly:
                with contextlib.suppress(ReplacedError, ConfigError):  # gone, or read-only
                    self._append(entries.Leave(), None)
        finally:
            self.replica.changes.notify()

    def keep_alive(self) -> None:
        if self._heartbeats and self._heart is None:
            self._last_beat = self.replica.timers.clock()
            arguments = (weakref.ref(self), self._stop, self.replica.timers.look_interval(self.replica.state))
            self._heart = threading.Thread(
                target=_beat, args=arguments, name="rollstore-heartbeat", daemon=True
            )
            self._heart.start()

    def look(self) -> float | None:
        """Beat if it is time. Returns when to look again, or None once there is nothing to keep."""
        with self.replica.lock:
            if self.closed or not (self.writers or self.leases or self.parked or self._in_doubt):
                self._heart = None
                return None
            try:
                self.replica.sync()
                silent = self.replica.timers.clock() - self._last_beat
                if self._in_doubt or silent >= self.replica.state.settings.lease_seconds / 5:
                    self.beat()
                self.end_overdue_leases()
            except (ReplacedError, ConfigError):  # for good: the next call says why
                self._heart = None
                return None
            except RollstoreError as error:
                logger.warning("Could not renew leases, and will try again: %s", error)
            return self.replica.timers.look_interval(self.replica.state)


def _beat(reference: "weakref.ref[Session]", stop: threading.Event, pause: float | None) -> None:
    # Through a weak reference, so that a handle that is dropped falls silent.
    while pause is not None and not stop.wait(pause):
        session = reference()
        pause = session.look() if session else None
        del session
