"""The rules for settings and for storage: checkpoints, restores and repacking."""

import numpy as np

from rollstore._format import entries
from rollstore._format.entries import chunk_keys
from rollstore._format.entries_2 import FieldChunks, Repack
from rollstore._format.rules import room
from rollstore._format.state.state import EntryId, Outcome, Refusal, State
from rollstore._tables.table import GONE


def configure(state: State, entry_id: EntryId, entry: entries.Configure) -> Outcome:
    """Replace the settings, unless another handle has changed them first.

    A subscription that is dropped loses its leases. Tighter bounds make room at once, as a write would.
    """
    if entry.revision != state.revision:
        return Refusal.VOID
    old, new, records = state.settings, entry.settings, state.records
    if not state.revision:
        state.creator = entry_id.handle
    state.revision += 1
    state.settings, state.leases_single_records = new, False
    state.chunks.freed += state.uploads  # of a restore that did not finish
    state.uploads = []
    for holdings in (state.delays, *(handle.leases for handle in state.handles.values())):
        for name in [each for each, held in holdings.items() if held.subscription not in new.subscriptions]:
            del holdings[name]
    state.undescribed |= records.configure(new) and records.table.count > 0
    state.settle(records.table.living())
    if new.samples_per_insert != old.samples_per_insert:
        paid = min(records.count, new.min_size or 0)
        state.ratio_start = (state.totals.written - paid, state.totals.sampled)
    room.make_room(state, room.Usage(0, 0, 0), entry_id.handle)
    return 0


def checkpoint(state: State, entry_id: EntryId, entry: entries.Checkpoint) -> Outcome:
    """Adopt a newer checkpoint and free the old one. A restore counts only if no entry came since it was
    made.
    """
    keys = chunk_keys(*entry_id, entry.pieces)
    if entry.covers <= state.checkpoint_covers or (entry.restores and entry.covers + 1 != state.position):
        state.chunks.freed += keys
        return Refusal.VOID
    state.chunks.freed += state.checkpoint_keys
    state.checkpoint_covers, state.checkpoint_keys, state.checkpoint_size = entry.covers, keys, entry.size
    return 0


def upload(state: State, entry_id: EntryId, entry: entries.Upload) -> Outcome:
    """Keep the chunks of a restore, unless the buffer exists by now."""
    (state.chunks.freed if state.revision else state.uploads).extend(chunk_keys(*entry_id, entry.pieces))
    return Refusal.VOID if state.revision else 0


def repack(state: State, entry_id: EntryId, entry: Repack) -> Outcome:
    """The records that are still stored now lie in the entry's chunks, which frees their old ones.

    A field's value that has been updated or moved since it was copied stays where it is.
    """
    chunks, found = state.chunks, state.records.table.find(entry.ids)
    keys = iter(chunk_keys(*entry_id, len(entry.chunks)))
    if entry.field is not None:
        layer = chunks.layer(entry.field)
        rows = np.where(layer.part[found] == entry.sources, found, GONE)
        chunks.add_field(FieldChunks(entry.field, layer.size[found], entry.chunks), keys, rows)
        return 0
    for key, piece in zip(keys, np.split(found, np.cumsum(entry.chunks)[:-1]), strict=False):
        indices = np.flatnonzero(piece != GONE)
        rows = piece[indices]
        chunks.release_own(rows)
        size = int(chunks.own_sizes(state.records.size[rows], rows).sum())
        chunks.add_part(key, chunks.moved_pointers(), rows, indices, size)
    return 0
