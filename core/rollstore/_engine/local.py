"""The engine of a handle that talks to its backend directly."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore._base.errors import LeaseLostError, RollstoreError
from rollstore._batches.batch import Batch
from rollstore._engine import snapshots
from rollstore._engine.interface import Read, Reason, Steps
from rollstore._engine.reading import Reading
from rollstore._engine.session import Session
from rollstore._engine.stage import Staging
from rollstore._engine.stats import stats_of
from rollstore._engine.writing import Writing
from rollstore._format import entries
from rollstore._format.settings import Settings
from rollstore._format.state.records import ASIDE
from rollstore._records.values import Limits
from rollstore._storage.backend import Sharing
from rollstore._tables.table import NO_ROWS


class LocalEngine:
    """See `Engine` for what each method means."""

    def __init__(self, session: Session, seed: int | None, limits: Limits) -> None:
        self.session, self.replica = session, session.replica
        self.reading = Reading(session, seed)
        self._writing = Writing(session)
        self.does_io = self.replica.does_io
        self.sample_quickly = self.reading.sample_quickly
        self.write_quickly = _never if self.does_io else Staging(session, limits).write

    @property
    def shared_path(self) -> str | None:
        return None if self.replica.backend.sharing == "private" else self.replica.backend.path

    @property
    def sharing(self) -> Sharing:
        return self.replica.backend.sharing

    @property
    def settings(self) -> Settings:
        return self.replica.state.settings

    def write(
        self, batch: Batch, sizes: np.ndarray, key: int | str | None, timeout: float
    ) -> Steps[np.ndarray]:
        return self._writing.write(batch, sizes, key, timeout)

    def lease(self, read: Read, timeout: float) -> Steps[tuple[Any, Batch]]:
        return self.reading.lease(read, timeout)

    def sample(self, read: Read, timeout: float) -> Steps[Batch]:
        return self.reading.sample(read, timeout)

    def _commit(self, entry: entries.Entry) -> int:
        with self.session:
            outcome = self.session.commit(entry)[1]
        assert isinstance(outcome, int)
        return outcome

    def _settle(self, leases: Sequence[int], entry: entries.Entry) -> None:
        with self.session:
            lost = self._commit(entry) != 0
            self.session.leases -= set(leases) - self.session.on_record.leases.keys()
        if lost:
            raise LeaseLostError(
                f"a lease on {self.session.name!r} is no longer held, so its records are delivered again. "
                f"That happens when a handle is silent for lease_seconds={self.settings.lease_seconds:g}"
            )

    def ack(self, leases: Sequence[Any]) -> None:
        self._settle(leases, entries.Ack(list(leases)))

    def give_back(self, lease: Any, reason: Reason, delay: float) -> None:
        try:
            self._settle([lease], entries.GiveBack(lease, reason, delay))
        finally:
            with self.replica.lock:
                self.session.leases.discard(lease)  # if the entry did not land, the next heartbeat lets it go

    def change_writers(self, change: int) -> int:
        session = self.session
        with session:
            if session.writers + change < 0:
                raise RollstoreError(
                    f"this handle has not acquired {session.name!r}, so it cannot release it"
                )
            session.catch_up()
            session.regain_places()
            total = self._commit(entries.SetWriters(session.writers + change))
            session.writers += change
            session.keep_alive()
            return total

    def update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._commit(entries.Prioritize(ids, priorities))

    def delete(self, ids: np.ndarray) -> int:
        return self._commit(entries.Delete(ids))

    def requeue(self, ids: np.ndarray) -> int:
        return self._commit(entries.Requeue(ids))

    def set_aside(self) -> Batch:
        def find() -> np.ndarray:
            records = self.replica.state.records
            rows = records.table.living()
            return rows[records.with_status(rows, ASIDE)]  # type: ignore[no-any-return]

        with self.session:
            self.session.catch_up()
            return self.reading.look(find, cache=False)

    def ids(self) -> np.ndarray:
        with self.session:
            self.replica.sync()
            records = self.replica.state.records
            rows = records.table.living()
            return records.table.ids[rows[records.visible(rows)]]  # type: ignore[no-any-return]

    def fetch(self, ids: np.ndarray, cache: bool) -> Batch:
        with self.session:
            self.replica.sync()
            return self.reading.look(lambda: self.replica.state.records.table.find_living(ids), cache)

    def evictions(self) -> np.ndarray:
        with self.session:
            evicted = self.replica.evicted.get(self.session.handle, [])
            self.replica.evicted[self.session.handle] = []
            return np.concatenate([NO_ROWS, *evicted])

    def size(self) -> int:
        with self.session:
            self.replica.sync()
            return self.replica.state.records.count

    def stats(self) -> dict[str, Any]:
        with self.session:
            self.replica.sync()
            return stats_of(self.replica.state, self.session.name)

    def reconfigure(self, changes: dict[str, Any]) -> None:
        with self.session:
            self.replica.sync()
            while self._commit(
                entries.Configure(self.replica.state.revision, self.settings.changed(changes))
            ):
                pass  # another handle changed the settings first

    def compact(self) -> None:
        with self.session:
            self.replica.sync()
            self.replica.tidy(self.session.header, at_once=True)

    def snapshot(self, path: str) -> None:
        snapshots.save(self.session, self.reading, path)

    def leave(self) -> bool:
        """End the session but not the replica, which others may share. False if it had already ended."""
        with self.replica.lock:
            if self.session.closed:
                return False
            with self.session:
                self.reading.close()
                self.replica.evicted.pop(self.session.handle, None)
                self.session.close()
            return True

    def destroy(self) -> None:
        with self.session:
            self.replica.destroy()
            self.session.number = 0  # so that closing appends nothing
            self.leave()
        self.replica.close()

    def close(self) -> None:
        was_open = True
        try:
            was_open = self.leave()
        finally:
            if was_open:
                self.replica.close()


def _never(data: Any, version: Any, episode: Any) -> np.ndarray | None:
    return None
