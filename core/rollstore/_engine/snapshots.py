"""Saves a buffer to one file, and starts a buffer on any storage from such a file.

The records are copied first, a part at a time, then again those that were updated meanwhile, and the
state last. So the snapshot shows the moment at which it ends, and writers are held up only for the last
few records.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import IO, Any

import msgspec
import numpy as np

from rollstore._base.errors import ConfigError
from rollstore._engine.reading import Reading
from rollstore._engine.replica import RecordsRemoved
from rollstore._engine.session import Session
from rollstore._format import checkpoint, entries
from rollstore._format.rules import handles
from rollstore._format.snapshot import MAGIC, Closing, Snapshot, write_closing, write_records
from rollstore._format.state.state import EntryId, State, Stream
from rollstore._payloads.packing import Packing
from rollstore._records.column_set import ColumnSet
from rollstore._records.sizes import measure, total_bytes
from rollstore._storage.snapshot_files import opened_snapshot
from rollstore._tables.table import GONE

Place = str | IO[bytes]
"""A path, or a server's temporary file."""

_PART_BYTES = 4 << 20
_FRAMED_PART_FACTOR = 8  # frames are shared only within a part
_PART_RECORDS = 1 << 15
_PASSES = 8  # over what was written meanwhile, before writers have to wait


class _Copier:
    """Writes the records to the file in the order of their ids."""

    def __init__(self, session: Session, file: IO[bytes]) -> None:
        self._session, self._replica, self._file = session, session.replica, file
        self.next_id = 0
        self._parts: list[tuple[int, int]] = []  # the first id of each, and how many updates there had been

    def next_rows(self) -> np.ndarray:
        """The living rows of the next part."""
        table, sizes = self._replica.state.records.table, self._replica.state.records.size
        start = int(table.ids[: table.end].searchsorted(self.next_id))
        if start < table.end:
            start += int(table.alive[start : table.end].argmax())
        rows = start + np.flatnonzero(table.alive[start : min(start + _PART_RECORDS, table.end)])
        return self._one_part(rows, sizes[rows])

    def copy_up_to(self, goal: int) -> None:
        while self.next_id < goal:
            with self._session:
                if not len(rows := self.next_rows()):
                    self.next_id = self._replica.state.next_id
                    return
                ids = self._replica.state.records.table.ids[rows]
                batch = self._replica.gather(rows, None, cache=False)
                self._parts.append((int(ids[0]), self._replica.state.updates))
            self._write(ids, batch)
            self.next_id = int(ids[-1]) + 1

    def copy_updated(self) -> None:
        """Write those records again that have been updated since they were copied."""
        state, records = self._replica.state, self._replica.state.records
        if not self._parts or state.updates == self._parts[0][1]:
            return
        rows, (first_ids, updates) = records.table.living(), np.array(self._parts).T
        rows = rows[
            records.track_updates()[rows]
            > updates[first_ids.searchsorted(records.table.ids[rows], "right") - 1]
        ]
        while len(some := self._one_part(rows, records.size[rows[:_PART_RECORDS]])):
            self._write(records.table.ids[some], self._replica.gather(some, None, cache=False))
            rows = rows[len(some) :]

    def _one_part(self, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        most = _PART_BYTES * (_FRAMED_PART_FACTOR if self._replica.state.settings.frames else 1)
        return rows[: min(int(sizes.cumsum().searchsorted(most)) + 1, len(sizes))]

    def _write(self, ids: np.ndarray, batch: ColumnSet) -> None:
        framing = self._replica.state.settings.framing
        # All the records go in one piece, so it is their total that must be within the bound.
        packing = framing and Packing.of(batch, np.array([total_bytes(measure(batch), len(batch))]), framing)
        write_records(self._file, ids, packing.chunk(slice(None)) if packing else batch)


def _opened(place: Place, mode: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    return opened_snapshot(place, mode) if isinstance(place, str) else contextlib.nullcontext(place)


def save(session: Session, reading: Reading, place: Place) -> None:
    replica = session.replica
    with _opened(place, "wb") as file:
        file.write(MAGIC)
        copier = _Copier(session, file)
        for done in range(_PASSES):
            with session:
                replica.sync()
                goal = replica.state.next_id
                if done and goal - copier.next_id <= len(copier.next_rows()):
                    break
            with contextlib.suppress(RecordsRemoved):
                copier.copy_up_to(goal)
        with session:
            late_at = file.tell()
            while True:
                with contextlib.suppress(RecordsRemoved):
                    copier.copy_up_to(replica.state.next_id)
                    copier.copy_updated()
                    break
            state = replica.state
            own_uses = reading.own_uses[state.records.table.living()]
            closing = Closing(checkpoint.dump(state), own_uses, json.dumps(reading.rng.bit_generator.state))
            closing.late_at, version = late_at if state.updates else None, state.format
        write_closing(file, closing, version)


def _detach(state: State) -> None:
    """Forget the handles and the storage that the state came from."""
    state.chunks.forget_all()
    stream = msgspec.structs.replace(state.stream, writers=0, acquisitions=0)
    state.stream = Stream(acquisitions=0, writers=state.stream.writers)  # so leaving writers end nothing
    for handle in list(state.handles):
        handles.leave(state, EntryId(handle, 0), entries.Leave())
    state.stream, state.chunks.freed = stream, []
    state.records.episodes.open.clear()
    state.checkpoint_covers, state.checkpoint_keys, state.checkpoint_size = 0, [], 0


def _read(file: IO[bytes], place: Place, changes: Mapping[str, Any]) -> Snapshot:
    snapshot = Snapshot(file, place if isinstance(place, str) else "that was sent")
    snapshot.state.settings.changed(changes)  # refused after the restore, they would leave a buffer behind
    return snapshot


def check(path: str, changes: Mapping[str, Any]) -> None:
    """Refuse what cannot be restored, before any storage is made for it. The records are not read."""
    with opened_snapshot(path, "rb") as file:
        _read(file, path, changes)


def restore(session: Session, reading: Reading, place: Place, changes: Mapping[str, Any]) -> None:
    replica = session.replica
    with _opened(place, "rb") as file, session:
        snapshot = _read(file, place, changes)
        saved = snapshot.state.records.table
        _detach(snapshot.state)
        replica.sync()
        if replica.state.revision or not replica.restore(snapshot, session.header):
            raise ConfigError(
                f"{session.name!r} already exists there: destroy it, or restore under another name"
            )
        rows = replica.state.records.table.find(saved.ids[saved.living()])
        reading.own_uses[rows[rows != GONE]] = snapshot.closing.own_uses[rows != GONE]
        reading.rng.bit_generator.state = json.loads(snapshot.closing.rng)
