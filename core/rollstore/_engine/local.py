"""The engine of a handle that talks to its backend directly."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore._base import signals
from rollstore._base.errors import LeaseLostError, RecordError, RollstoreError
from rollstore._base.waiting import Steps, T
from rollstore._engine import updating
from rollstore._engine.interface import Change, Command, Engine, Found, Reason
from rollstore._engine.preview import Previews
from rollstore._engine.private import PrivateReplica
from rollstore._engine.reading import Reading
from rollstore._engine.session import Session
from rollstore._engine.stage import Staging
from rollstore._engine.summaries import Summaries
from rollstore._engine.writing import Writing
from rollstore._format import entries
from rollstore._format.settings import Settings
from rollstore._format.state.state import State
from rollstore._kernels import compiled
from rollstore._records.column_set import ColumnSet
from rollstore._records.targets import current_target
from rollstore._records.values import Limits
from rollstore._selection.read import Read


class LocalEngine(Engine):
    def __init__(self, session: Session, seed: int | None, limits: Limits) -> None:
        self.session, self.replica, self.limits = session, session.replica, limits
        self.reading = Reading(session, seed)
        self.summaries = Summaries(session, self.reading)
        self._writing = Writing(session)
        backend = self.replica.backend
        self.does_io, self.sharing = self.replica.does_io, backend.sharing
        self.shared_path = None if backend.sharing == "private" else backend.path
        self._staging: Staging | None = None
        self._previews: Previews | None = None
        # A staged write counts as stored, and a device may yet turn out to have no room for it.
        if isinstance(self.replica, PrivateReplica) and self.replica.device is None:
            self._staging = Staging(session, limits)
            # Bound directly, since one more call would add a tenth to a small write.
            self.stage = self._staging.write  # type: ignore[method-assign]
            if compiled:
                self._previews = Previews(session, self.replica, self._staging, self.reading)
                self.prioritize_at_once = self._previews.prioritize  # type: ignore[method-assign]

    @property
    def settings(self) -> Settings:
        return self.replica.state.settings

    def current_state(self) -> State:
        self.replica.sync()
        return self.replica.state

    def write(
        self, batch: ColumnSet, sizes: np.ndarray, key: int | str | None, timeout: float
    ) -> Steps[np.ndarray]:
        return self._writing.write(batch, sizes, key, timeout)

    def sample_at_once(self, read: Read) -> ColumnSet | None:
        if self._previews and current_target() is None and (batch := self._previews.sample(read)) is not None:
            return batch
        return self.reading.plain_sample(read.n) if read.is_plain_sample else None

    def prioritize(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        if not self.prioritize_at_once(ids, priorities):
            with self.session:
                self.session.commit(entries.Prioritize(ids, priorities))

    def size(self) -> int:
        if self._staging and (size := self._staging.size()) is not None:
            return size
        with self.session:
            return self.current_state().records.count

    def read(self, read: Read, timeout: float) -> Steps[Found]:
        return self.reading.read(read, timeout)

    def execute(self, command: Command[T]) -> T:
        if command.slow or command.locks_itself:
            return command.run(self)
        with self.session:
            return command.run(self)

    def _settle(
        self, leases: Sequence[int], entry: entries.Ack | entries.GiveBack, change: Change | None
    ) -> None:
        session = self.session
        lost = (
            session.count(entry) if change is None else updating.apply(session, self.limits, change, entry)
        ) != 0
        session.leases -= set(leases) - session.on_record.leases.keys()
        if lost:
            most = self.settings.max_lease_seconds
            overdue = f"when it holds a lease for max_lease_seconds={most:g}, " if most else ""
            raise LeaseLostError(
                f"a lease on {session.name!r} is no longer held, so its records are delivered again. "
                f"That happens when a handle is silent for lease_seconds={self.settings.lease_seconds:g}, "
                f"{overdue}at a rewind, and at `rollstore release`"
            )

    def ack(self, leases: Sequence[Any], change: Change | None = None) -> None:
        with self.session:
            self._settle(leases, entries.Ack(list(leases)), change)

    def give_back(self, lease: Any, reason: Reason, delay: float, change: Change | None = None) -> None:
        with self.session:
            try:
                self._settle([lease], entries.GiveBack(lease, reason, delay), change)
            except RecordError:
                raise
            except BaseException:
                self.session.leases.discard(lease)  # if the entry did not land, the next heartbeat lets it go
                raise

    def change_writers(self, change: int) -> int:
        session = self.session
        with session:
            if session.writers + change < 0:
                raise RollstoreError(
                    f"this handle has not acquired {session.name!r}, so it cannot release it"
                )
            session.catch_up()
            session.register_again()
            total = session.count(entries.SetWriters(session.writers + change))
            session.writers += change
            session.keep_alive()
            return total

    def forget(self) -> None:
        """Free what the replica keeps for this handle."""
        self.reading.close()
        self.replica.evicted.pop(self.session.handle, None)
        self.replica.on_expiry.pop(self.session.handle, None)
        self.replica.on_set_aside.pop(self.session.handle, None)
        self.replica.labels.pop(self.session.handle, None)

    def leave(self, quietly: bool = False) -> bool:
        """End the session but not the replica, which others may share. False if it had already ended."""
        with signals.deferred, self.replica.lock:
            if self.session.closed:
                return False
            with self.session:
                self.forget()
                self.session.close(quietly)
            return True

    def destroy(self) -> None:
        with signals.deferred:
            with self.session:
                self.replica.destroy()
                self.leave(quietly=True)
            self.replica.close()

    def close(self) -> None:
        was_open = True
        with signals.deferred:
            try:
                was_open = self.leave()
            finally:
                if was_open:
                    self.replica.close()
