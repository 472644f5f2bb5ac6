"""The replica of a buffer that nobody else can open. It applies entries at once and encodes nothing."""

from collections.abc import Callable, Container

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._base.signals import undisturbed
from rollstore._batches.batch import Batch
from rollstore._engine.replica import Replica
from rollstore._format.entries import Header
from rollstore._format.state.state import EntryId, Outcome, Refusal
from rollstore._storage.backend import Backend
from rollstore._tables.table import Rows


class PrivateReplica(Replica):
    does_io = False

    def __init__(self, backend: Backend, clock: Callable[[], float]) -> None:
        super().__init__(backend, clock)
        self._arriving: Batch | None = None
        self._half_changed = False
        self._parked: dict[EntryId, Batch] = {}

    def sync(self) -> None:
        if self._half_changed:
            raise CorruptionError(
                f"{self.backend.name!r} was interrupted in the middle of a change, and being in memory it "
                "cannot be rebuilt"
            )

    def commit(self, header: Header, batch: Batch | None = None) -> Outcome:
        self.sync()
        return undisturbed(self._commit, header, batch)

    def _commit(self, header: Header, batch: Batch | None) -> Outcome:
        self._arriving, self._half_changed = batch, True
        outcome = self._apply(header)
        if batch is not None and outcome == Refusal.PARKED:
            self._parked[EntryId(header.handle, header.number)] = batch._copy()
        elif len(self._parked) > len(self.state.parked):
            self._parked = {entry_id: self._parked[entry_id] for entry_id in self.state.parked}
        self._arriving, self._half_changed = None, False
        self.changes.notify()
        return outcome

    def payloads(self, rows: np.ndarray, cache: bool, only: Container[str] | None = None) -> Batch:
        return self.pools.take(rows, only)

    def admitted(self, entry_id: EntryId, rows: slice) -> None:
        batch = self._parked.pop(entry_id, self._arriving)
        assert batch is not None
        self.pools.put(rows, batch, self.state.settings.capacity, self.state.settings.max_bytes)

    def removing(self, rows: Rows) -> None:
        self.pools.release(rows)
