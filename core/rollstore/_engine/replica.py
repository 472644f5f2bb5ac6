"""This process's copy of a buffer: the state, the payloads and whoever waits for them."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from typing import Literal

import numpy as np

from rollstore._base.waiting import Changes
from rollstore._batches.batch import Batch
from rollstore._engine.timers import Timers
from rollstore._format import entries
from rollstore._format.rules import replay
from rollstore._format.state.state import Observer, Outcome, State
from rollstore._payloads.memory import Pools
from rollstore._storage.backend import Backend
from rollstore._tables.table import Rows


class RecordsRemoved(Exception):
    """Records left between being picked and being loaded. Pick again."""


class Replica(Observer, ABC):
    """Several sessions may share one. Callers hold `lock`."""

    does_io: bool

    def __init__(self, backend: Backend, clock: Callable[[], float]) -> None:
        self.backend = backend
        self.origin = secrets.randbits(32)
        self.lock = threading.RLock()
        self.state = State()
        self.state.observer = self
        self.pools = Pools(self.state.records.table)
        self.timers = Timers(clock)
        self.changes = Changes(self._on_wait)
        self.evicted: dict[int, list[np.ndarray]] = {}  # for the handles that asked
        self.flush_stage: Callable[[], None] | None = None  # set while the state lacks staged records

    @abstractmethod
    def sync(self) -> None:
        """Bring the state up to date."""

    @abstractmethod
    def commit(self, header: entries.Header, batch: Batch | None = None) -> Outcome:
        """Append an entry, with the records of a write, and bring the state up to date."""

    @abstractmethod
    def payloads(self, rows: np.ndarray, cache: bool, only: Container[str] | None = None) -> Batch:
        """Copies of some records, or of just some of their fields. May raise RecordsRemoved."""

    def tidy(self, next_header: Callable[[entries.Entry], entries.Header], at_once: bool = False) -> None:
        """Give space back if it is time to."""

    def destroy(self) -> None:
        """Remove the buffer from its storage. A private one simply ends with its handle."""

    def close(self) -> None:
        self.backend.close()

    def _on_wait(self) -> None:
        pass

    def _apply(self, header: entries.Header) -> Outcome:
        self.timers.heard[header.handle] = self.timers.clock()
        outcome = replay.apply(self.state, header)
        if type(header.entry) is entries.Configure:
            self.timers.start_all(self.state)
        return outcome

    def adopt(self, state: State) -> None:
        """Go on from a loaded state, keeping what this process alone knows about each record."""
        old, new = self.state.records.table, state.records.table
        old_rows = old.living()
        new_rows = new.find(old.ids[old_rows])
        stays = new_rows >= 0
        if not stays.all():
            self.removing(old_rows[~stays])
        for name, column in old.columns.items():
            if not isinstance(name, str) and column.values is not None:
                new.column(name, column.dtype, column.default).array()[new_rows[stays]] = column[
                    old_rows[stays]
                ]
        for number, handle in state.handles.items():
            if number not in self.state.handles or self.state.handles[number].number != handle.number:
                self.timers.heard.pop(number, None)
        self.state, state.observer = state, self
        self.pools.attach(new)
        self.timers.start_all(state)

    def evicting(self, writer: int, rows: Rows) -> None:
        if writer in self.evicted:
            self.evicted[writer].append(self.state.records.table.ids[rows].copy())

    def timer_started(self, kind: Literal["delay", "group"], number: int) -> None:
        self.timers.start(self.state, kind, number)
