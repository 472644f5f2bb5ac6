"""The engine of a handle whose buffer, or shard, lives in a server."""

import contextlib
import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore._base import signals
from rollstore._base.errors import CorruptionError, LeaseLostError, RecordError, RollstoreError
from rollstore._base.waiting import Deadline, Steps, T, run
from rollstore._engine.commands import SaveSnapshot, Size
from rollstore._engine.interface import Change, Command, Engine, Found, Reason
from rollstore._format.settings import Settings
from rollstore._format.state.recent_keys import own_key
from rollstore._records.column_set import ColumnSet
from rollstore._selection.read import Read
from rollstore._service import messages, snapshot_transfer
from rollstore._service.ahead import ReadingLoop
from rollstore._service.bypass import Bypass, OpenStorage
from rollstore._service.connection import Connection
from rollstore._service.messages import Again, Located, ReadCall, WriteCall
from rollstore._service.transport import ServerGoneError
from rollstore._storage.backend import Sharing
from rollstore._storage.snapshot_files import ClientPath, opened_snapshot


class RemoteEngine(Engine):
    """Any call may run twice, so each is made safe to repeat."""

    does_io = stacks_as_it_sends = True
    sharing: Sharing = "network"

    def __init__(
        self,
        connection: Connection,
        shared_path: str,
        open_storage: OpenStorage | None = None,
        shares_memory: bool = False,
    ) -> None:
        """The last two let large payloads go round the server. See `Bypass`."""
        self._bypass = Bypass(connection, open_storage, shares_memory)
        self.connection, self.shared_path = connection, shared_path
        self.leases_ahead = True
        self._loop = ReadingLoop(functools.partial(_give_back_unseen, connection))
        self._changing_writers = threading.Lock()
        self._acknowledging = threading.Lock()  # only a handle's last Ack succeeds when it is repeated

    @property
    def settings(self) -> Settings:
        return self.connection.settings

    def write(
        self, batch: ColumnSet, sizes: np.ndarray, key: int | str | None, timeout: float
    ) -> Steps[np.ndarray]:
        self._loop.interrupt()
        deadline = Deadline(timeout)
        call = WriteCall(batch, sizes, own_key() if key is None else key, timeout)
        with self.connection.staying_in_touch():
            while isinstance(ids := (yield from self._bypass.write(call)), Again):
                call = call._replace(timeout=deadline.left)
            return ids

    def read(self, read: Read, timeout: float) -> Steps[Found]:
        deadline, reaches = Deadline(timeout), self._bypass.reaches
        found: Found | Located | Again | None
        loops, found = self._loop.begin(read)
        while True:
            if found is None:
                call = ReadCall(read, timeout, deadline.waited, reaches, loops)
                found = yield from self.connection.call(call)
            if isinstance(found, Located) and (found := self._fetch(found, read)) is None:
                reaches = None
            if isinstance(found, Found):
                if self.leases_ahead:
                    self._loop.delivered(read, found.lease)
                return found
            if isinstance(found, Again) and found.why:
                yield deadline.sleep(0, lambda _, why=found.why: why)  # type: ignore[misc]  # logs a long wait
            found = None

    def _fetch(self, located: Located, read: Read) -> Found | None:
        found = None
        try:
            found = self._bypass.fetch(located, read.fields)
        except CorruptionError:
            pass  # the server meets it too, and counts the failed delivery
        finally:
            if found is None and located.found.lease is not None:
                with contextlib.suppress(LeaseLostError):
                    self.give_back(located.found.lease, "unseen", 0)
        return found

    def execute(self, command: Command[T]) -> T:
        if type(command) is not Size:
            self._loop.interrupt()
        if type(command) is SaveSnapshot and isinstance(command.path, ClientPath):
            with opened_snapshot(command.path, "wb") as file:
                snapshot_transfer.fetch(self.connection, self.connection.ask(messages.StartSnapshot()), file)
            return None  # type: ignore[return-value]
        return self.connection.ask(command)  # type: ignore[no-any-return]

    def ack(self, leases: Sequence[Any], change: Change | None = None) -> None:
        with signals.deferred, self._acknowledging:
            self._loop.interrupt()
            read = self._loop.next_after(leases)
            then = None if read is None else ReadCall(read, math.inf, 0, self._bypass.reaches)
            try:
                ahead = self.connection.ask(messages.Ack(list(leases), change, then))
            except LeaseLostError:
                if len(leases) == 1:
                    self.connection.leases.discard(leases[0])
                raise
            self.connection.leases.difference_update(leases)
            self._loop.acknowledged(leases, ahead)

    def give_back(self, lease: Any, reason: Reason, delay: float, change: Change | None = None) -> None:
        repeats: list[int] = []
        still_held = False
        with signals.deferred:
            self._loop.interrupt()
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
            self._loop.interrupt()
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
            self._loop.interrupt()
            repeats: list[int] = []
            try:
                run(self.connection.call(messages.Destroy(), repeats))
            except ServerGoneError:
                if not repeats:  # or else the first try destroyed it
                    raise
            self.connection.transport.stop_server()
            self.close()

    def close(self) -> None:
        with signals.deferred:
            self._loop.interrupt()
            self._bypass.close()
            self.connection.close()


def _give_back_unseen(connection: Connection, lease: int) -> None:
    try:
        connection.ask(messages.GiveBack(lease, "unseen", 0, None))
    finally:
        connection.leases.discard(lease)
