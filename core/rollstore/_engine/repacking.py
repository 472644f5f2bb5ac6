"""Moves the few records that are left in chunks into new ones, so that the old chunks can be dropped."""

from collections.abc import Iterator

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._base.logs import logger
from rollstore._engine.replica import NextHeader, Replica
from rollstore._format import entries
from rollstore._format.state.state import State
from rollstore._payloads.chunking import Located, chunk_lengths, locate, split
from rollstore._payloads.interface import MissingChunk
from rollstore._payloads.stored import StoredPayloads
from rollstore._records.column_set import ColumnSet
from rollstore._records.sizes import measure, total_bytes
from rollstore._storage.chunk import Chunk
from rollstore._tables.table import as_run

_SPARE_BYTES = 2 << 20
_BYTES_PER_ENTRY = 4 << 20
_RECORDS_PER_ENTRY = 1 << 15
# It starts at twice the payload and ends at no more than 1.5 times, so it runs seldom.
_FULL_ENOUGH = 2 / 3


class Repacking:
    def __init__(self) -> None:
        self._unavoidable = 0  # the excess that the last run left, such as records that are set aside

    def run_if_due(
        self, replica: Replica, payloads: StoredPayloads, next_header: NextHeader, asked: bool = False
    ) -> None:
        excess = _excess(replica.state)
        self._unavoidable = 0 if asked else max(min(self._unavoidable, excess), 0)
        if excess - self._unavoidable < _SPARE_BYTES or not replica.backend.frees_records:
            return
        try:
            for ids in _rounds(replica.state):
                _move(replica, payloads, ids, next_header)
        except MissingChunk:
            pass  # another handle is doing the same
        except CorruptionError as error:  # the caller's own entry has landed, and must not look failed
            logger.warning("Could not free space: %s", error)
        self._unavoidable = _excess(replica.state)


def _excess(state: State) -> int:
    return state.chunks.stored_bytes - 2 * state.records.bytes


def _rounds(state: State) -> Iterator[np.ndarray]:
    """The ids of the records in sparse chunks, in lots of whole chunks that each suit one entry."""
    table, stored = state.records.table, state.chunks.bytes_by_key()
    rows = table.living()
    sparse = [
        (table.ids[own], size)
        for located in locate(state, rows)
        if (size := state.records.size.total(own := rows[located.among])) < _FULL_ENOUGH * stored[located.key]
    ]
    lot: list[np.ndarray] = []
    filled = count = 0
    for ids, size in sparse:
        lot.append(ids)
        filled, count = filled + size, count + len(ids)
        if filled >= _BYTES_PER_ENTRY or count >= _RECORDS_PER_ENTRY:
            yield np.concatenate(lot)
            lot, filled, count = [], 0, 0
    if lot:
        yield np.concatenate(lot)


def _move(replica: Replica, payloads: StoredPayloads, ids: np.ndarray, next_header: NextHeader) -> None:
    state = replica.state
    rows = state.records.table.find_living(ids)
    parts, moved = [], []
    for located, chunk in payloads.loaded(locate(state, rows)):
        if _is_sparse(state, located, chunk, rows[located.among]):
            parts.append(chunk.take(as_run(located.inside)).copy())
            moved.append(rows[located.among])
    if parts:
        rows = np.concatenate(moved)
        lengths = chunk_lengths(len(rows), state.records.size[rows])
        entry = entries.Repack(state.records.table.ids[rows], lengths)
        replica.append(next_header(entry), [Chunk(part) for part in split(ColumnSet.join(parts), lengths)])


def _is_sparse(state: State, located: Located, chunk: ColumnSet, rows: np.ndarray) -> bool:
    """After a checkpoint of release 0.1.0, a run's size was only a guess. Now it is known."""
    size = total_bytes(measure(chunk), len(chunk))
    if located.first_id is not None:
        state.chunks.correct_size(located.first_id, size)
    return state.records.size.total(rows) < _FULL_ENOUGH * size
