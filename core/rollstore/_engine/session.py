"""One handle's identity in the log: it numbers the entries and keeps what the handle holds alive."""

import secrets
import threading
import weakref
from collections.abc import Callable

from rollstore._base.errors import RollstoreError
from rollstore._base.waiting import Deadline, UntilChange, logger
from rollstore._batches.batch import Batch
from rollstore._engine.replica import Replica
from rollstore._format import entries
from rollstore._format.state.state import Handle, Outcome, Refusal


class Session:
    """`with session:` takes the replica's lock for one step of a call."""

    def __init__(self, replica: Replica, heartbeats: bool, handle: int | None = None) -> None:
        self.replica = replica
        self.name = replica.backend.name
        self.handle = secrets.randbits(63) if handle is None else handle
        self.number = self.on_record.number
        self.writers = self.on_record.writers
        self.leases = set(self.on_record.leases)
        self.parked: set[int] = set()
        self.closed = False
        self.opening_entries = 0  # a handle that only looks must not append even to say goodbye
        self._in_doubt = False  # an append failed, but may have landed
        self._heartbeats = heartbeats
        self._heart: threading.Thread | None = None
        self._stop = threading.Event()
        self._last_beat = 0.0

    def __enter__(self) -> None:
        replica = self.replica
        replica.lock.acquire()
        try:
            if self.closed:
                raise RollstoreError(f"{self.name!r} is closed")
            if replica.flush_stage is not None:
                replica.flush_stage()
        except BaseException:
            replica.lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self.replica.lock.release()

    @property
    def on_record(self) -> Handle:
        """What the log says about this handle."""
        return self.replica.state.handles.get(self.handle) or Handle()

    def header(self, entry: entries.Entry) -> entries.Header:
        self.number += 1
        return entries.Header(
            self.handle, self.number, min(self.parked) if self.parked else self.number, entry
        )

    def commit(self, entry: entries.Entry, batch: Batch | None = None) -> tuple[int, Outcome]:
        """Append an entry, and return its number and outcome."""
        header = self.header(entry)
        try:
            outcome = self.replica.commit(header, batch)
            if outcome == Refusal.PARKED:  # before the next header, which says what this handle waits for
                self.parked.add(header.number)
                self.keep_alive()
            self.replica.tidy(self.header)
        except BaseException:
            self.parked.discard(header.number)
            self._in_doubt = True
            self.keep_alive()
            raise
        return header.number, outcome

    def run_timers(self) -> None:
        timers = self.replica.timers
        while timers.clock() >= timers.next_check:
            self.replica.sync()
            for entry in timers.due(self.replica.state, self.handle):
                self.commit(entry)

    def catch_up(self) -> None:
        self.replica.sync()
        self.run_timers()

    def pause(self, deadline: Deadline, describe: Callable[[float], str]) -> UntilChange:
        timers = self.replica.timers
        return deadline.pause(self.replica.changes, timers.next_check - timers.clock(), describe)

    def beat(self) -> None:
        self.commit(entries.Heartbeat(self.writers, sorted(self.leases), sorted(self.parked)))
        self._in_doubt, self._last_beat = False, self.replica.timers.clock()

    def regain_places(self) -> None:
        """A writer that was paused for too long has been expired, but is still a writer."""
        if self.writers and self.on_record.writers != self.writers:
            self.beat()

    def close(self) -> None:
        self.closed = True
        self._stop.set()
        try:
            if self.number > self.opening_entries:
                self.replica.commit(self.header(entries.Leave()))
        finally:
            self.replica.changes.notify()

    def keep_alive(self) -> None:
        if self._heartbeats and self._heart is None:
            self._last_beat = self.replica.timers.clock()
            arguments = (weakref.ref(self), self._stop, self._next_look())
            self._heart = threading.Thread(
                target=_beat, args=arguments, name="rollstore-heartbeat", daemon=True
            )
            self._heart.start()

    def _next_look(self) -> float:
        # At least every second, since another handle may shorten lease_seconds.
        return min(self.replica.state.settings.lease_seconds / 8, 1.0)

    def _look(self) -> float | None:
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
            except RollstoreError as error:
                logger.warning("Could not renew leases, and will try again: %s", error)
            return self._next_look()


def _beat(reference: "weakref.ref[Session]", stop: threading.Event, pause: float | None) -> None:
    # Through a weak reference, so that a handle that is dropped falls silent.
    while pause is not None and not stop.wait(pause):
        session = reference()
        pause = session._look() if session else None
        del session
