"""Moves the few values that are left in chunks into new ones, so that the old chunks can be dropped."""

from collections.abc import Iterator

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._base.logs import logger
from rollstore._engine.replica import NextHeader, Replica
from rollstore._format.chunk_bytes import values_in
from rollstore._format.entries_2 import FieldChunks, Repack
from rollstore._format.state.chunks import NO_PART
from rollstore._format.state.state import State
from rollstore._payloads.chunking import cut, cut_field, locate, needed_sizes, stand_in
from rollstore._payloads.interface import MissingChunk
from rollstore._payloads.stored import StoredPayloads
from rollstore._records.column_set import ColumnSet
from rollstore._records.sizes import measure, total_bytes
from rollstore._storage.chunk import Chunk
from rollstore._tables.table import as_run

_BYTES_PER_ENTRY = 4 << 20
_RECORDS_PER_ENTRY = 1 << 15
# It starts at twice the payload and ends at no more than 1.5 times, so it runs seldom.
_FULL_ENOUGH = 2 / 3


class Repacking:
    spare_bytes = 2 << 20

    def __init__(self) -> None:
        self._unavoidable = 0  # the excess that the last run left

    def run_if_due(
        self, replica: Replica, payloads: StoredPayloads, next_header: NextHeader, asked: bool = False
    ) -> None:
        excess = _excess(replica.state)
        self._unavoidable = 0 if asked else max(min(self._unavoidable, excess), 0)
        if excess - self._unavoidable < self.spare_bytes:
            return
        try:
            for field in [*[None] * replica.backend.frees_records, *replica.state.chunks.layers]:
                for ids in _lots(replica.state, field):
                    _move(replica, payloads, ids, field, next_header)
        except MissingChunk:
            pass  # another handle is doing the same
        except CorruptionError as error:  # the caller's own entry has landed, and must not look failed
            logger.warning("Could not free space: %s", error)
        self._unavoidable = _excess(replica.state)


def _excess(state: State) -> int:
    return state.chunks.stored_bytes - 2 * state.records.all_bytes


def _lots(state: State, field: str | None) -> Iterator[np.ndarray]:
    """The ids of the records in sparse chunks, in lots of whole chunks that each suit one entry."""
    table, stored = state.records.table, state.chunks.bytes_by_key()
    rows = table.living()
    ids, sizes = table.ids[rows], needed_sizes(state, rows, field)
    lot: list[np.ndarray] = []
    filled = count = 0
    for key, among, _, _ in locate(state, rows, field):
        if (size := int(sizes[among].sum())) < _FULL_ENOUGH * stored[key]:
            lot.append(ids[among])
            filled, count = filled + size, count + len(among)
        if filled >= _BYTES_PER_ENTRY or count >= _RECORDS_PER_ENTRY:
            yield np.concatenate(lot)
            lot, filled, count = [], 0, 0
    if lot:
        yield np.concatenate(lot)


def _move(
    replica: Replica, payloads: StoredPayloads, ids: np.ndarray, field: str | None, next_header: NextHeader
) -> None:
    state = replica.state
    rows = state.records.table.find_living(ids)
    parts, moved = [], []
    for located, loaded in payloads.loaded(locate(state, rows, field)):
        chunk = values_in(loaded)
        assert chunk is not None
        own, size = rows[located.among], total_bytes(measure(chunk), len(chunk))
        if located.first_id is not None:  # after a checkpoint of release 0.1.0 it was only a guess
            state.chunks.correct_size(located.first_id, size)
        if needed_sizes(state, own, field).sum() < _FULL_ENOUGH * size:
            parts.append(chunk.take(as_run(located.inside)).copy())
            moved.append(own)
    if not parts:
        return
    rows, batch = np.concatenate(moved), ColumnSet.join(parts)
    entry, framing = Repack(state.records.table.ids[rows], [], field), state.settings.framing
    if field is None:
        batch = _without_replaced(state, rows, batch)
        entry.chunks, contents = cut(batch, measure(batch), framing if replica.backend.keeps_bytes else None)
    else:
        layered = FieldChunks(field, needed_sizes(state, rows, field))
        contents = cut_field(batch, layered, framing)
        entry.chunks, entry.sources = layered.chunks, state.chunks.layers[field].part[rows]
    replica.append(next_header(entry), list(map(Chunk, contents)))


def _without_replaced(state: State, rows: np.ndarray, batch: ColumnSet) -> ColumnSet:
    for name in state.chunks.layers.keys() & set(batch.top_level_names()):
        if (replaced := state.chunks.layers[name].part[rows] != NO_PART).any():
            batch = batch.with_field(name, stand_in(name, int(replaced.sum())), replaced)
    return batch
