"""The engine of a handle whose buffer, or shard, lives in a server."""

import itertools
import secrets
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore._base import signals
from rollstore._base.errors import LeaseLostError, RecordError, RollstoreError
from rollstore._base.waiting import Deadline, Steps, T, run
from rollstore._engine.interface import Change, Command, Engine, Found, Reason
from rollstore._format.settings import Settings
from rollstore._records.column_set import ColumnSet
from rollstore._selection.read import Read
from rollstore._service import messages
from rollstore._service.connection import Connection
from rollstore._service.messages import Again, ReadCall, WriteCall


class RemoteEngine(Engine):
    """Any call may run twice, so each is made safe to repeat."""

    does_io = True
    sharing = "network"

    def __init__(self, connection: Connection, shared_path: str) -> None:
        self.connection, self.shared_path = connection, shared_path
        self._keys = itertools.count(-(2**63) + secrets.randbits(62))
        self._changing_writers = threading.Lock()
        self._acknowledging = threading.Lock()  # only a handle's last Ack succeeds when it is repeated

    @property
    def settings(self) -> Settings:
        return self.connection.settings

    def write(
        self, batch: ColumnSet, sizes: np.ndarray, key: int | str | None, timeout: float
    ) -> Steps[np.ndarray]:
        own_key, deadline = next(self._keys), Deadline(timeout)
        self.connection.writes.add(own_key)
        try:
            while True:
                ids = yield from self.connection.call(
                    WriteCall(batch, sizes, own_key if key is None else key, timeout)
                )
                if not isinstance(ids, Again):
                    return ids  # type: ignore[no-any-return]
                timeout = deadline.left
        finally:
            self.connection.writes.discard(own_key)

    def read(self, read: Read, timeout: float) -> Steps[Found]:
        deadline = Deadline(timeout)
        while True:
            found = yield from self.connection.call(ReadCall(read, timeout, deadline.waited))
            if not isinstance(found, Again):
                return found  # type: ignore[no-any-return]
            if found.why:
                yield deadline.sleep(0, lambda _, why=found.why: why)  # type: ignore[misc]  # logs a long wait

    def execute(self, command: Command[T]) -> T:
        return self.connection.ask(command)  # type: ignore[no-any-return]

    def ack(self, leases: Sequence[Any], change: Change | None = None) -> None:
        with signals.deferred, self._acknowledging:
            try:
                self.connection.ask(messages.Ack(list(leases), change))
            except LeaseLostError:
                if len(leases) == 1:
                    self.connection.leases.discard(leases[0])
                raise
            self.connection.leases.difference_update(leases)

    def give_back(self, lease: Any, reason: Reason, delay: float, change: Change | None = None) -> None:
        repeats: list[int] = []
        still_held = False
        with signals.deferred:
            try:
                run(self.connection.call(messages.GiveBack(lease, reason, delay, change), repeats))
            except LeaseLostError:
                if not repeats:  # or else the first try gave it back
                    raise
            except RecordError:
                still_held = True
                raise
            finally:
                if not still_held:
                    self.connection.leases.discard(lease)

    def change_writers(self, change: int) -> int:
        connection = self.connection
        with signals.deferred, self._changing_writers:
            held = connection.writers or 0
            if held + change < 0:
                raise RollstoreError(
                    f"this handle has not acquired {connection.name!r}, so it cannot release it"
                )
            connection.writers = None
            try:
                total: int = connection.ask(messages.SetWriters(held + change))
                held += change
            finally:
                connection.writers = held
            return total

    def destroy(self) -> None:
        with signals.deferred:
            self.connection.ask(messages.Destroy())
            self.connection.transport.stop_server()
            self.close()

    def close(self) -> None:
        with signals.deferred:
            self.connection.close()
