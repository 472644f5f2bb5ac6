"""Cuts records into chunks, and finds them there again."""

from typing import NamedTuple

import numpy as np

from rollstore._format.chunk_bytes import FieldValues
from rollstore._format.entries_2 import FieldChunks
from rollstore._format.state.chunks import CHUNK_BYTES, NO_PART, Pointers
from rollstore._format.state.state import State
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import ARRAY, OBJECT, Column
from rollstore._records.sizes import measure, total_bytes
from rollstore._storage.backend import Backend

_CHUNK_RECORDS = 4096
HEAVY_BYTES = 1 << 10
"""A field of this size in the average record gets chunks of its own, if the write has enough of it."""
LEAST_HEAVY_BYTES = 16 << 10


def chunk_lengths(count: int, sizes: np.ndarray) -> list[int]:
    if len(sizes) == 1:
        step = min(max(CHUNK_BYTES // max(int(sizes[0]), 1), 1), _CHUNK_RECORDS)
        return [min(step, count - start) for start in range(0, count, step)]
    lengths, filled = [0], 0
    for size in sizes.tolist():
        if lengths[-1] and (filled + size > CHUNK_BYTES or lengths[-1] == _CHUNK_RECORDS):
            lengths.append(0)
            filled = 0
        lengths[-1] += 1
        filled += size
    return lengths


def split(batch: ColumnSet, lengths: list[int]) -> list[ColumnSet]:
    if len(lengths) == 1:
        return [batch]
    payload, ends = ColumnSet(batch.columns, len(batch)), np.cumsum(lengths).tolist()
    return [payload.take(slice(end - length, end)) for length, end in zip(lengths, ends, strict=True)]


def cut_field(batch: ColumnSet, field: FieldChunks) -> list[FieldValues]:
    """Cut one field of the batch into chunks, and note their lengths in `field`."""
    field.chunks = chunk_lengths(batch.length, field.sizes)
    starts = np.cumsum([0, *field.chunks]).tolist()
    return list(map(FieldValues, split(batch.only({field.name}), field.chunks), starts))


def stand_in(name: str, count: int) -> ColumnSet:
    """Takes no bytes, and keeps a field's position in a record whose value lies elsewhere."""
    return ColumnSet({(name,): Column(ARRAY, np.empty((count, 0), "S1"))}, count)


def stand_ins(batch: ColumnSet) -> list[str]:
    """The fields of a chunk's records that lie elsewhere."""
    return [
        path[0] for path, column in batch.columns.items() if column.layout() == (ARRAY, np.dtype("S1"), (0,))
    ]


def heavy_fields(batch: ColumnSet, sizes: np.ndarray, least: int, backend: Backend) -> list[FieldChunks]:
    """The top-level fields that all records have, that average `least` bytes, and that the backend does
    not show.
    """
    least = max(least * batch.length, LEAST_HEAVY_BYTES)
    if backend.shows == "records" or total_bytes(sizes, batch.length) < least:
        return []
    found = []
    for name in batch.top_level_names():
        values = batch.only({name})
        own_sizes = measure(values).astype(np.int64)
        hidden = backend.shows == "nothing" or not any(map(_holds_scalars, values.columns.values()))
        if hidden and total_bytes(own_sizes, batch.length) >= least and values.present(name).all():
            found.append(FieldChunks(name, own_sizes))
    return found


def _holds_scalars(column: Column) -> bool:
    if column.kind != OBJECT:
        return column.values.ndim == 1
    return not all(type(item) in (list, bytes) or getattr(item, "ndim", 0) for item in column.values)


def cut_heavy(
    batch: ColumnSet, sizes: np.ndarray, heavy: list[FieldChunks]
) -> tuple[ColumnSet, np.ndarray, list[FieldValues]]:
    """The rest of the records, its sizes, and the chunks of the heavy fields."""
    chunks = [chunk for field in heavy for chunk in cut_field(batch, field)]
    for field in heavy:
        batch, sizes = batch.with_field(field.name, stand_in(field.name, batch.length)), sizes - field.sizes
    return batch, sizes, chunks


class Located(NamedTuple):
    """Some of the rows that were asked for, which all lie in one chunk."""

    key: str
    among: np.ndarray  # their indices among the rows
    inside: np.ndarray  # their indices in the chunk
    first_id: int | None = None  # of a chunk that holds a run of ids


def locate(state: State, rows: np.ndarray, field: str | None = None) -> list[Located]:
    """The records' own chunks, or else the parts of those records that have this field in a layer."""
    chunks, among = state.chunks, np.arange(len(rows))
    if field is not None:
        return _in_parts(state, chunks.layers[field], rows, among[chunks.layers[field].part[rows] != NO_PART])
    found = []
    if chunks.moved is not None:
        moved = chunks.moved.part[rows] != NO_PART
        found, among = _in_parts(state, chunks.moved, rows, among[moved]), among[~moved]
    ids = state.records.table.ids_of(rows[among])
    runs, members = _grouped(chunks.runs.rows_of(ids))
    first_ids = chunks.runs.table.ids[runs].tolist()
    for key, first_id, own in zip(chunks.runs.keys(runs), first_ids, members, strict=True):
        found.append(Located(key, among[own], ids[own] - first_id, first_id))
    return found


def _in_parts(state: State, pointers: Pointers, rows: np.ndarray, among: np.ndarray) -> list[Located]:
    parts, members = _grouped(pointers.part[rows[among]])
    inside = pointers.index[rows[among]]
    return [
        Located(state.chunks.parts[part].key, among[own], inside[own])
        for part, own in zip(parts.tolist(), members, strict=True)
    ]


def _grouped(values: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each distinct value, and the indices at which it stands."""
    if len(values) and not np.count_nonzero(values != values[0]):
        return values[:1], [np.arange(len(values))]
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()] if len(values) else []
    return ordered[starts], [order[a:b] for a, b in zip(starts, [*starts[1:], None], strict=False)]
