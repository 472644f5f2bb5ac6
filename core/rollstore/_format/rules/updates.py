"""The rules for records that change, and for those that wait for a field."""

import numpy as np

from rollstore._format import entries, entries_2
from rollstore._format.entries import chunk_keys
from rollstore._format.notes import UNKNOWN, names_within
from rollstore._format.rules import deliveries
from rollstore._format.state.chunks import NO_PART
from rollstore._format.state.records import NO_VERSION
from rollstore._format.state.state import EntryId, Outcome, Refusal, State
from rollstore._tables.indexes import PRESENCE
from rollstore._tables.table import GONE


def update(state: State, entry_id: EntryId, entry: entries_2.Update) -> Outcome:
    """Give the records that are still there their new fields, however full the buffer is. Gives how many.

    With a lease to settle it does both, and gives what the settling does. If the lease is lost it does
    neither.
    """
    settles, names = entry.settles, [field.name for field in entry.fields]
    if not entry.notes.keys() >= set(names_within(state.settings.noted_fields, set(names))):
        state.chunks.freed += chunk_keys(*entry_id, entry.chunk_count())
        return Refusal.LACKS_NOTES
    if settles is None:
        return _apply(state, entry_id, entry, names)
    if deliveries.holds(state, entry_id.handle, settles):
        _apply(state, entry_id, entry, names)
    else:
        state.chunks.freed += chunk_keys(*entry_id, entry.chunk_count())
    if isinstance(settles, entries.Ack):
        return deliveries.ack(state, entry_id, settles)
    return deliveries.give_back(state, entry_id, settles)


def _apply(state: State, entry_id: EntryId, entry: entries_2.Update, names: list[str]) -> int:
    records, found = state.records, state.records.table.find(entry.ids)
    present = records.present(found)
    among = np.flatnonzero(present)
    rows, keys = found[among], iter(chunk_keys(*entry_id, entry.chunk_count()))
    for field, old_sizes in zip(entry.fields, entry.old_sizes, strict=True):
        if field.chunks:
            # The updater's word holds only for a value in the record's own chunk, which never changes.
            layer = state.chunks.layer(field.name)
            old_sizes = np.where(layer.part[found] == NO_PART, old_sizes, layer.size[found])
            state.chunks.add_field(field, keys, np.where(present, found, GONE))
        if np.count_nonzero(growth := field.sizes - old_sizes):
            records.resize(rows, np.broadcast_to(growth, len(found))[among])
    if entry.versions is not None:
        given = entry.versions[among]
        records.version[rows] = np.minimum(records.version[rows], np.where(given < 0, NO_VERSION, given))
        records.indexes.touch(rows, PRESENCE)  # which every index of versions follows
    state.updates += 1
    records.track_updates().array()[rows] = state.updates
    if entry.notes:
        records.note(rows, entry.notes, among)
    state.observer.updated(rows, among, names)
    return len(rows)


def describe(state: State, entry_id: EntryId, entry: entries_2.Describe) -> Outcome:
    """Take in the notes, but only where there are none: an update since then knows better."""
    if entry.revision != state.revision:
        return Refusal.VOID
    records, found = state.records, state.records.table.find(entry.ids)
    for name in sorted(entry.notes.keys() & records.noted.keys()):
        among = np.flatnonzero((found != GONE) & (records.noted[name].kind[found] == UNKNOWN))
        records.note(found[among], {name: entry.notes[name]}, among)
    if entry.last:
        state.undescribed = False
        state.settle(records.table.living())
    return 0


def give_up_waiting(state: State, entry_id: EntryId, entry: entries_2.GiveUpWaiting) -> Outcome:
    """After the end of the stream, set aside the waiting records that no subscription has left to work on."""
    if entry.progress != state.progress or state.stream.status == "open" or state.undescribed:
        return Refusal.VOID
    state.settle(state.records.give_up_on(state.records.stranded(state.records.table.living())))
    return 0
