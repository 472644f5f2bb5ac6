"""Saves what is intact in a damaged buffer as a snapshot.

Past damage in the log, replay could acknowledge the wrong records, since a lease names no ids. So only
writes and updates count from there on: a record may come back that had left, but none that is intact
stays behind.
"""

import itertools
import time
from collections.abc import Container, Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from rollstore._base.errors import BackendError
from rollstore._engine import snapshots
from rollstore._engine.reading import Reading
from rollstore._engine.replica import NextHeader, Replica
from rollstore._engine.session import Session
from rollstore._engine.timers import Timers
from rollstore._format.chunk_bytes import FieldValues
from rollstore._format.entries import Entry, Write, chunk_key, chunk_keys
from rollstore._format.entries_2 import FieldChunks, Repack, Rewind, Update
from rollstore._format.headers import Header
from rollstore._format.rules import handles, marks, updates, upkeep, writes
from rollstore._format.snapshot import Snapshot
from rollstore._format.state.chunks import NO_PART
from rollstore._format.state.state import EntryId, Outcome, Refusal, State
from rollstore._payloads.chunking import stand_ins
from rollstore._payloads.interface import MissingChunk
from rollstore._payloads.stored import StoredPayloads
from rollstore._records.column_set import ColumnSet
from rollstore._records.sizes import measure, total_bytes
from rollstore._repair.verification import History, Inspector, damaged_chunks
from rollstore._storage.chunk import Chunk, content_of
from rollstore._tables.table import GONE, NO_ROWS

LostFields = dict[str, list[int]]
"""By field, the ids of the records whose value of it is gone."""


class Salvaged(NamedTuple):
    records: int
    without_metadata: int
    without_a_field: int


def salvage(inspector: Inspector, history: History, path: str) -> Salvaged:
    """A record that has lost only a heavy or updated field is saved without it, and set aside."""
    state, bare, lost = history.state, range(0), LostFields()
    if not state.revision:  # not even the settings are known
        state.revision = 1
        state.records.configure(state.settings)
    if not history.whole:
        bare = _add_later_writes(inspector, history, lost)
    table = state.records.table
    for damaged in list(damaged_chunks(inspector, state)):
        if damaged.field is None:
            state.records.remove(table.find_living(damaged.ids))
        else:
            lost.setdefault(damaged.field, []).extend(damaged.ids.tolist())
    lost_rows = {field: table.find_living(np.array(ids, np.int64)) for field, ids in lost.items()}
    incomplete = _set_aside_without(state, lost_rows)
    session = Session(_Frozen(inspector, state, lost_rows), heartbeats=False)
    snapshots.save(session, Reading(session, None), path)
    return Salvaged(table.count, len(table.find_living(np.array(bare, np.int64))), incomplete)


def _set_aside_without(state: State, lost: dict[str, np.ndarray]) -> int:
    records = state.records
    if not len(incomplete := np.unique(np.concatenate([NO_ROWS, *lost.values()]))):
        return 0
    for field, rows in lost.items():
        layer = state.chunks.layer(field)
        records.resize(rows, -layer.size[rows])
        state.chunks.release_parts(layer.part[rows])
        layer.part[rows], layer.size[rows] = NO_PART, 0
    # Drop the notes on fields, so that the salvaged buffer takes them afresh from the values.
    records.configure(msgspec.structs.replace(state.settings, wait_for={}, indexed=()))
    state.undescribed, state.format = records.configure(state.settings), 2
    for name in records.subscriptions:  # end all leases first, since a leased record cannot be set aside
        marks.rewind(state, EntryId(0, 0), Rewind(name, None, None))
    records.set_aside(incomplete, "lacking_fields")
    state.settle(incomplete)
    return len(incomplete)


def _add_later_writes(inspector: Inspector, history: History, lost: LostFields) -> range:
    """Returns the ids of the records that were found without a log entry."""
    state, settings = history.state, history.state.settings
    later = {
        EntryId(header.handle, header.sequence): header.entry
        for header in history.later
        if isinstance(header.entry, Write) and not _was_applied(state, header)
    }
    # The salvaged buffer takes its notes afresh, from the values.
    state.settings = msgspec.structs.replace(settings, wait_for={}, indexed=())
    state.records.configure(state.settings)
    for header in history.later:
        if not _was_applied(state, header):
            _follow_values(inspector, state, EntryId(header.handle, header.sequence), header.entry)
    parked, state.parked = state.parked, {}
    known = {*state.chunks.bytes_by_key(), *state.chunks.freed}
    known.update(
        key for entry_id, e in (parked | later).items() for key in chunk_keys(*entry_id, e.chunk_count())
    )
    unbounded = dict.fromkeys(["capacity", "max_bytes", "max_groups", "samples_per_insert"])
    state.settings, state.stream.status = msgspec.structs.replace(state.settings, **unbounded), "open"
    for entry_id, entry in parked.items():
        _store(state, entry_id, entry)
    first_bare = state.next_id
    for entry_id, found in itertools.groupby(inspector.other_chunks(known), key=lambda each: each[0]):
        _add_bare(state, entry_id, found, lost)
    bare = range(first_bare, state.next_id)
    for entry_id, entry in later.items():
        _store(state, entry_id, entry)
    state.settings = settings
    state.undescribed = state.records.configure(settings)
    state.format = 2 if state.chunks.layers or state.chunks.moved or state.undescribed else state.format
    return bare


def _follow_values(inspector: Inspector, state: State, entry_id: EntryId, entry: Entry) -> None:
    """Apply an update or a repack to the records from before the damage, whose ids alone are certain."""
    if isinstance(entry, Update):
        # An update whose chunks are all gone was refused, or has been replaced since.
        if any(chunk is not None for chunk in inspector.chunks(chunk_keys(*entry_id, entry.chunk_count()))):
            updates.update(state, entry_id, msgspec.structs.replace(entry, settles=None))
    elif isinstance(entry, Repack) and entry.field is not None:
        parts = state.chunks.layer(entry.field).part[state.records.table.find(entry.ids)]
        upkeep.repack(
            state, entry_id, msgspec.structs.replace(entry, sources=np.where(parts == NO_PART, -2, parts))
        )
    elif isinstance(entry, Repack) and entry.ids.max() < state.next_id:
        upkeep.repack(state, entry_id, entry)


def _add_bare(
    state: State, entry_id: EntryId, found: Iterable[tuple[EntryId, int, Chunk]], lost: LostFields
) -> None:
    """The records in the chunks of an entry that is lost."""
    chunks, table, first_id = state.chunks, state.records.table, state.next_id
    in_order, lacking = True, dict[str, list[int]]()
    for expected, (_, index, chunk) in enumerate(found):
        content = content_of(chunk)
        if isinstance(content, ColumnSet) and len(content):
            in_order, sizes = in_order and index == expected, measure(content)
            for name in stand_ins(content):
                lacking.setdefault(name, []).extend(range(state.next_id, state.next_id + len(content)))
            chunks.add_runs(
                (*entry_id, index), [state.next_id], [len(content)], [total_bytes(sizes, len(content))]
            )
            _store(state, entry_id, Write(len(content), sizes, may_wait=False))
        elif isinstance(content, FieldValues) and in_order and lacking:
            values, rows = (
                content.values,
                table.find(np.arange(len(content.values)) + first_id + content.start),
            )
            field = FieldChunks(values.top_level_names()[0], measure(values), [len(values)])
            chunks.add_field(field, iter([chunk_key(*entry_id, index)]), rows)
            state.records.resize(rows[rows != GONE], np.broadcast_to(field.sizes, len(rows))[rows != GONE])
    for name, ids in lacking.items():
        rows = table.find_living(np.array(ids))
        lost.setdefault(name, []).extend(table.ids[rows[chunks.layer(name).part[rows] == NO_PART]].tolist())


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

    def __init__(self, inspector: Inspector, state: State, lost: dict[str, np.ndarray]) -> None:
        super().__init__(inspector.backend, inspector.caller, Timers(time.monotonic, always_watching=True))
        self.payloads = StoredPayloads(self.state, self.backend, self.caller, cache_bytes=0, lends=False)
        self._lost = lost
        self.adopt(state)

    def sync(self) -> None:
        pass

    def append(self, header: Header, chunks: list[Chunk]) -> Outcome:
        raise NotImplementedError("saving a snapshot appends nothing")

    def restore(self, snapshot: Snapshot, next_header: NextHeader) -> bool:
        raise NotImplementedError("it only saves a snapshot")

    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        try:
            batch = super().gather(rows, fields, cache)
        except MissingChunk:
            raise BackendError("the buffer changed during the salvage: stop what uses it first") from None
        for field, lost in self._lost.items():  # their own chunks hold an older value, or a stand-in
            if (mask := np.isin(rows, lost)).any():
                batch = batch.with_field(field, ColumnSet({}, int(mask.sum())), mask)
        return batch
