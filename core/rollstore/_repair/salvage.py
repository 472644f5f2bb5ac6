"""Saves what is intact in a damaged buffer as a snapshot.

Past damage in the log, replay could acknowledge the wrong records, since a lease names no ids. So only the
writes count from there on: a record may come back that had left, but none that is intact stays behind.
"""

import time
from collections.abc import Container

import msgspec
import numpy as np

from rollstore._base.errors import BackendError
from rollstore._batches import intake
from rollstore._batches.batch import Batch
from rollstore._engine import snapshots
from rollstore._engine.reading import Reading
from rollstore._engine.replica import Replica
from rollstore._engine.session import Session
from rollstore._format.entries import Header, Write, chunk_keys
from rollstore._format.rules import handles, writes
from rollstore._format.state.state import EntryId, Outcome, Refusal, State
from rollstore._payloads.stored import Loader, MissingChunk
from rollstore._records.values import Limits
from rollstore._repair.verification import History, Reader, damaged_chunks

_NO_LIMITS = Limits(record_bytes=2**62, fields=2**31)


def salvage(reader: Reader, history: History, path: str) -> tuple[int, int]:
    """Returns how many records the snapshot holds, and how many of them have lost their metadata."""
    state, bare = history.state, range(0)
    if not state.revision:  # not even the settings are known
        state.revision = 1
        state.records.subscribe(state.settings.subscriptions)
    if not history.whole:
        bare = _add_later_writes(reader, history)
    for _, _, ids in list(damaged_chunks(reader, state)):
        state.records.remove(state.records.table.find(ids))
    session = Session(_Frozen(reader, state), heartbeats=False)
    snapshots.save(session, Reading(session, None), path)
    return state.records.table.count, len(state.records.table.find_living(np.array(bare, np.int64)))


def _add_later_writes(reader: Reader, history: History) -> range:
    """Returns the ids of the records that were found without a log entry."""
    state, settings = history.state, history.state.settings
    later = {
        EntryId(header.handle, header.number): header.entry
        for header in history.later
        if isinstance(header.entry, Write) and not _was_applied(state, header)
    }
    parked, state.parked = state.parked, {}
    known = {*state.chunks.keys(state.chunks.table.living()), *state.chunks.freed}
    known.update(
        key for entry_id, e in (parked | later).items() for key in chunk_keys(*entry_id, len(e.chunks))
    )
    unbounded = dict.fromkeys(["capacity", "max_bytes", "max_groups", "samples_per_insert"])
    state.settings, state.stream.status = msgspec.structs.replace(settings, **unbounded), "open"
    for entry_id, entry in parked.items():
        _store(state, entry_id, entry)
    first_bare = state.next_id
    for entry_id, index, chunk in reader.other_chunks(known):
        if isinstance(batch := chunk._content, Batch) and len(batch):
            state.chunks.add(*entry_id, [state.next_id], [len(batch)])
            state.chunks.table.columns["index"][state.chunks.table.end - 1] = index
            _store(state, entry_id, Write(len(batch), intake.measure(batch, _NO_LIMITS), may_wait=False))
    bare = range(first_bare, state.next_id)
    for entry_id, entry in later.items():
        _store(state, entry_id, entry)
    state.settings = settings
    return bare


def _was_applied(state: State, header: Header) -> bool:
    return header.handle in state.handles and header.number <= state.handles[header.handle].number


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

    def __init__(self, reader: Reader, state: State) -> None:
        super().__init__(reader.backend, time.monotonic)
        self.adopt(state)
        self._loader = Loader(reader.backend, reader.storage, self.pools, cache_bytes=0)

    def sync(self) -> None:
        pass

    def commit(self, header: Header, batch: Batch | None = None) -> Outcome:
        raise NotImplementedError("saving a snapshot appends nothing")

    def payloads(self, rows: np.ndarray, cache: bool, only: Container[str] | None = None) -> Batch:
        try:
            return self._loader.payloads(self.state, rows, cache, only)
        except MissingChunk:
            raise BackendError("the buffer changed during the salvage: stop what uses it first") from None
