"""Saves what is intact in a damaged buffer as a snapshot.

Past damage in the log, replay could acknowledge the wrong records, since a lease names no ids. So only the
writes count from there on: a record may come back that had left, but none that is intact stays behind.
"""

import time
from collections.abc import Container

import msgspec
import numpy as np

from rollstore._base.errors import BackendError
from rollstore._engine import snapshots
from rollstore._engine.reading import Reading
from rollstore._engine.replica import NextHeader, Replica
from rollstore._engine.session import Session
from rollstore._engine.timers import Timers
from rollstore._format.entries import Header, Repack, Write, chunk_keys
from rollstore._format.rules import handles, upkeep, writes
from rollstore._format.snapshot import Snapshot
from rollstore._format.state.state import EntryId, Outcome, Refusal, State
from rollstore._payloads.interface import MissingChunk
from rollstore._payloads.stored import StoredPayloads
from rollstore._records.column_set import ColumnSet
from rollstore._records.sizes import measure, total_bytes
from rollstore._repair.verification import History, Inspector, damaged_chunks
from rollstore._storage.chunk import Chunk, content_of


def salvage(inspector: Inspector, history: History, path: str) -> tuple[int, int]:
    """Returns how many records the snapshot holds, and how many of them have lost their metadata."""
    state, bare = history.state, range(0)
    if not state.revision:  # not even the settings are known
        state.revision = 1
        state.records.subscribe(state.settings.subscriptions)
    if not history.whole:
        bare = _add_later_writes(inspector, history)
    for _, _, ids in list(damaged_chunks(inspector, state)):
        state.records.remove(state.records.table.find(ids))
    session = Session(_Frozen(inspector, state), heartbeats=False)
    snapshots.save(session, Reading(session, None), path)
    return state.records.table.count, len(state.records.table.find_living(np.array(bare, np.int64)))


def _add_later_writes(inspector: Inspector, history: History) -> range:
    """Returns the ids of the records that were found without a log entry."""
    state, settings = history.state, history.state.settings
    later = {
        EntryId(header.handle, header.sequence): header.entry
        for header in history.later
        if isinstance(header.entry, Write) and not _was_applied(state, header)
    }
    for header in history.later:  # ids are certain only for the records that were there before the damage
        if isinstance(entry := header.entry, Repack) and entry.ids.max() < state.next_id:
            upkeep.repack(state, EntryId(header.handle, header.sequence), entry)
    parked, state.parked = state.parked, {}
    known = {*state.chunks.bytes_by_key(), *state.chunks.freed}
    known.update(
        key for entry_id, e in (parked | later).items() for key in chunk_keys(*entry_id, e.chunk_count())
    )
    unbounded = dict.fromkeys(["capacity", "max_bytes", "max_groups", "samples_per_insert"])
    state.settings, state.stream.status = msgspec.structs.replace(settings, **unbounded), "open"
    for entry_id, entry in parked.items():
        _store(state, entry_id, entry)
    first_bare = state.next_id
    for entry_id, index, chunk in inspector.other_chunks(known):
        if isinstance(batch := content_of(chunk), ColumnSet) and len(batch):
            sizes = measure(batch)
            state.chunks.add_runs(
                (*entry_id, index), [state.next_id], [len(batch)], [total_bytes(sizes, len(batch))]
            )
            _store(state, entry_id, Write(len(batch), sizes, may_wait=False))
    bare = range(first_bare, state.next_id)
    for entry_id, entry in later.items():
        _store(state, entry_id, entry)
    state.settings = settings
    return bare


def _was_applied(state: State, header: Header) -> bool:
    return header.handle in state.handles and header.sequence <= state.handles[header.handle].sequence


def _store(state: State, entry_id: EntryId, entry: Write) -> None:
    if entry_id.handle not in state.handles:
        handles.register(state, entry_id.handle)
    # An earlier write with its key may have been refused, and an open group with its key may have timed out.
    entry = msgspec.structs.replace(entry, key=None)
    if writes.write(state, entry_id, entry) is Refusal.GROUP_SIZE:
        writes.write(state, entry_id, msgspec.structs.replace(entry, group_sizes=None))


class _Frozen(Replica):
    """A state that follows no log, with its payloads in the storage."""

    does_io = True

    def __init__(self, inspector: Inspector, state: State) -> None:
        super().__init__(inspector.backend, inspector.caller, Timers(time.monotonic, always_watching=True))
        self.payloads = StoredPayloads(self.state, self.backend, self.caller, cache_bytes=0, lends=False)
        self.adopt(state)

    def sync(self) -> None:
        pass

    def append(self, header: Header, chunks: list[Chunk]) -> Outcome:
        raise NotImplementedError("saving a snapshot appends nothing")

    def restore(self, snapshot: Snapshot, next_header: NextHeader) -> bool:
        raise NotImplementedError("it only saves a snapshot")

    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        try:
            return super().gather(rows, fields, cache)
        except MissingChunk:
            raise BackendError("the buffer changed during the salvage: stop what uses it first") from None
