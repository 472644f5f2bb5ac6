"""This process's copy of a buffer: the state, the payloads and whoever waits for them."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from typing import Literal

import numpy as np

from rollstore._base.waiting import Changes
from rollstore._engine.timers import Timers
from rollstore._engine.watcher import Watcher
from rollstore._format import entries
from rollstore._format.headers import Header
from rollstore._format.rules import replay
from rollstore._format.settings import Settings
from rollstore._format.snapshot import Snapshot
from rollstore._format.state.dropping import AsideReason
from rollstore._format.state.state import EntryId, Observer, Outcome, State
from rollstore._payloads.interface import Payloads
from rollstore._records.column_set import ColumnSet
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.chunk import Chunk
from rollstore._tables.table import Rows

NextHeader = Callable[[entries.Entry], Header]
"""Numbers an entry as the next of some session."""

NO_FIELDS = frozenset[str]()


class RecordsRemoved(Exception):
    """Records left or moved between being picked and being loaded. Pick again."""


class Replica(Observer, ABC):
    """Several sessions may share one. Callers hold `lock`."""

    does_io: bool
    encodes_entries = True
    payloads: Payloads

    def __init__(self, backend: Backend, caller: Caller, timers: Timers) -> None:
        self.backend, self.caller, self.timers = backend, caller, timers
        self.origin = secrets.randbits(32)
        self.lock = threading.RLock()
        self.state = State()
        self.state.observer = self
        self.watcher = Watcher(self.watch)
        self.changes = Changes(self.watcher.wake if self.does_io else lambda: None)
        self.evicted: dict[int, list[np.ndarray]] = {}  # for the handles that asked
        self.on_expiry: dict[int, Callable[[], None]] = {}  # for the handles that use this replica
        self.on_set_aside: dict[int, Callable[[AsideReason, int, Settings], None]] = {}  # likewise
        self.labels: dict[int, str] = {}  # likewise
        self.flush_stage: Callable[[], None] | None = None  # set while the state lacks staged records

    @abstractmethod
    def sync(self) -> None:
        """Bring the state up to date."""

    @abstractmethod
    def append(self, header: Header, chunks: list[Chunk]) -> Outcome:
        """Add an entry to the log, and bring the state up to it."""

    @abstractmethod
    def restore(self, snapshot: Snapshot, next_header: NextHeader) -> bool:
        """Start the buffer from a snapshot. False if someone else has started it first."""

    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        """Copies of some records, or of some of their top-level fields. May raise RecordsRemoved."""
        if fields == NO_FIELDS:
            return ColumnSet({}, len(rows))
        return self.payloads.gather(rows, fields, cache)

    def tidy(self, next_header: NextHeader, after: entries.Entry) -> None:
        """Give space back if it is time to."""

    def compact(self, next_header: NextHeader) -> None:
        """Give space back now."""

    def destroy(self) -> None:
        """Remove the buffer from its storage. A private one simply ends with its handle."""

    def close(self) -> None:
        self.watcher.stop()
        self.backend.close()

    def watch(self) -> float | None:
        """Look at the log for the timers. Returns the seconds until the next look, or None if none is
        needed.
        """
        with self.lock:
            if not self.timers.need_watching(self.state):
                return None
            self.sync()
            return self.timers.look_interval(self.state)

    def _note_look(self) -> None:
        """The log has just been read."""
        self.timers.count_look(self.state)
        self._keep_watching()

    def _keep_watching(self) -> None:
        if not self.watcher.is_looking and self.timers.need_watching(self.state):
            self.watcher.start(self.timers.look_interval(self.state))

    def _apply(self, header: Header, version: int) -> Outcome:
        outcome = replay.apply(self.state, header, version)
        if version == self.state.format:
            self.timers.hear(header.handle)
        if type(header.entry) is entries.Configure:
            self.timers.start_all(self.state)
        elif self.state.settings.wait_for:
            self.timers.start(self.state, "waiting", self.state.progress)
        return outcome

    def adopt(self, state: State) -> None:
        """Go on from a loaded state, keeping what this process alone knows about each record."""
        old = self.state
        if len(gone := state.records.table.take_local_columns(old.records.table)):
            self.removing(gone)
        for handle, now in state.handles.items():
            before = old.handles.get(handle)
            if before is None or before.sequence != now.sequence:
                self.timers.hear(handle)
            elif now.writers < before.writers or len(now.leases) < len(before.leases):
                self.expired(handle)
        self.state, state.observer = state, self
        self.payloads.attach(state)
        self.timers.start_all(state)

    def admitted(self, entry_id: EntryId, rows: slice) -> None:
        self.payloads.admit(entry_id, rows)

    def updated(self, rows: np.ndarray, among: np.ndarray, fields: list[str]) -> None:
        self.payloads.patch(rows, among, fields)

    def removing(self, rows: Rows) -> None:
        self.payloads.release(rows)

    def evicting(self, writer: int, rows: Rows) -> None:
        if writer in self.evicted:
            self.evicted[writer].append(self.state.records.table.ids[rows].copy())

    def expired(self, handle: int) -> None:
        if handle in self.on_expiry:
            self.on_expiry[handle]()

    def timer_started(self, kind: Literal["delay", "group"], subject: int) -> None:
        self.timers.start(self.state, kind, subject)

    def lease_started(self, lease: EntryId) -> None:
        self.timers.start_lease(self.state, lease)

    def set_aside(self, reason: AsideReason, count: int) -> None:
        for hear in self.on_set_aside.values():
            hear(reason, count, self.state.settings)
