"""The replica of a buffer that nobody else can open. It applies entries at once and encodes nothing."""

from rollstore._base.errors import CorruptionError
from rollstore._engine.replica import NextHeader, Replica
from rollstore._engine.timers import Timers
from rollstore._format.entries import pack
from rollstore._format.headers import Header, read_back
from rollstore._format.snapshot import Snapshot
from rollstore._format.state.state import EntryId, Outcome
from rollstore._payloads.device import DevicePayloads
from rollstore._payloads.memory import MemoryPayloads
from rollstore._records.tensors import Device
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.chunk import Chunk


class PrivateReplica(Replica):
    does_io = False
    payloads: MemoryPayloads

    def __init__(
        self, backend: Backend, caller: Caller, timers: Timers, served: bool, device: Device = None
    ) -> None:
        super().__init__(backend, caller, timers)
        self.device = device
        self.payloads = (
            MemoryPayloads(self.state, served) if device is None else DevicePayloads(self.state, device)
        )
        self._served, self._half_changed = served, False
        self.encodes_entries = served

    def sync(self) -> None:
        if self._half_changed:
            raise CorruptionError(
                f"{self.backend.name!r} was interrupted in the middle of a change, and being in memory it "
                "cannot be rebuilt"
            )
        if self._served:
            self._note_look()

    def append(self, header: Header, chunks: list[Chunk]) -> Outcome:
        self.sync()
        if self._served:  # a rule that met a client's bad values would leave the state half changed
            header = read_back(pack(header))
        self._half_changed = True
        outcome = self._apply(header, max(self.state.format, header.entry.needs_format()))
        self.payloads.finish(EntryId(header.handle, header.sequence))
        self._half_changed = False
        if self._served:
            self._keep_watching()  # the entry may have started something to watch
        self.changes.notify()
        return outcome

    def close(self) -> None:
        super().close()
        if isinstance(self.payloads, DevicePayloads):
            with self.lock:
                self.payloads.close()

    def restore(self, snapshot: Snapshot, next_header: NextHeader) -> bool:
        self.adopt(snapshot.state)
        for rows, batch in snapshot.parts():
            self.payloads.fill(rows, batch)
        return True
