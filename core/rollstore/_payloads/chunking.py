"""Cuts records into chunks, and finds them there again."""

import itertools
from typing import NamedTuple

import numpy as np

from rollstore._format.chunk_bytes import FieldValues
from rollstore._format.entries_2 import FieldChunks
from rollstore._format.packed import Packed
from rollstore._format.state.chunks import CHUNK_BYTES, NO_PART, Part
from rollstore._format.state.state import State
from rollstore._payloads.packing import CHUNK_RECORDS, Packing
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import ARRAY, OBJECT, Column
from rollstore._records.frames import Framing
from rollstore._records.sizes import measure, total_bytes
from rollstore._storage.backend import Backend

HEAVY_BYTES = 1 << 10
"""A field of this size in the average record gets chunks of its own, if the write has enough of it."""
LEAST_HEAVY_BYTES = 16 << 10


def chunk_lengths(count: int, sizes: np.ndarray) -> list[int]:
    if len(sizes) == 1:
        step = min(max(CHUNK_BYTES // max(int(sizes[0]), 1), 1), CHUNK_RECORDS)
        return [min(step, count - start) for start in range(0, count, step)]
    lengths, filled = [0], 0
    for size in sizes.tolist():
        if lengths[-1] and (filled + size > CHUNK_BYTES or lengths[-1] == CHUNK_RECORDS):
            lengths.append(0)
            filled = 0
        lengths[-1] += 1
        filled += size
    return lengths


Cut = ColumnSet | FieldValues | Packed


def cut(
    batch: ColumnSet, sizes: np.ndarray, framing: Framing | None, of_a_field: bool = False
) -> tuple[list[int], list[Cut]]:
    """The length and the content of each chunk."""
    packing = Packing.of(batch, sizes, framing)
    lengths = packing.chunk_lengths(sizes) if packing else chunk_lengths(batch.length, sizes)
    if len(lengths) == 1 and not packing and not of_a_field:
        return lengths, [batch]
    spans = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(lengths, initial=0)))
    if packing:
        return lengths, [packing.chunk(rows, rows.start if of_a_field else None) for rows in spans]
    payload = ColumnSet(batch.columns, len(batch))
    return lengths, [
        FieldValues(payload.take(rows), rows.start) if of_a_field else payload.take(rows) for rows in spans
    ]


def cut_field(batch: ColumnSet, field: FieldChunks, framing: Framing | None) -> list[Cut]:
    """Cut one field of the batch into chunks, and note their lengths in `field`."""
    field.chunks, chunks = cut(batch.only({field.name}), field.sizes, framing, of_a_field=True)
    return chunks


def stand_in(name: str, count: int) -> ColumnSet:
    """Takes no bytes, and keeps a field's position in a record whose value lies elsewhere."""
    return ColumnSet({(name,): Column(ARRAY, np.empty((count, 0), "S1"))}, count)


def stand_ins(batch: ColumnSet) -> list[str]:
    """The fields of a chunk's records that lie elsewhere."""
    return [
        path[0] for path, column in batch.columns.items() if column.layout() == (ARRAY, np.dtype("S1"), (0,))
    ]


def heavy_fields(
    batch: ColumnSet, sizes: np.ndarray, least: int, backend: Backend, framing: Framing | None
) -> list[FieldChunks]:
    """The top-level fields that all records have, that average `least` bytes, and that the backend does
    not show. Fields that share frames stay together in the records' own chunks.
    """
    least = max(least * batch.length, LEAST_HEAVY_BYTES)
    if backend.shows == "records" or total_bytes(sizes, batch.length) < least:
        return []
    found = []
    for name in batch.top_level_names():
        values = batch.only({name})
        if framing and any(map(framing.shares, values.columns)):
            continue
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
    batch: ColumnSet, sizes: np.ndarray, heavy: list[FieldChunks], framing: Framing | None
) -> tuple[ColumnSet, np.ndarray, list[Cut]]:
    """The rest of the records, its sizes, and the chunks of the heavy fields."""
    chunks = [chunk for field in heavy for chunk in cut_field(batch, field, framing)]
    for field in heavy:
        batch, sizes = batch.with_field(field.name, stand_in(field.name, batch.length)), sizes - field.sizes
    return batch, sizes, chunks


class Located(NamedTuple):
    """Some of the rows that were asked for, which all lie in one chunk."""

    key: str
    among: np.ndarray  # their indices among the rows
    inside: np.ndarray  # their indices in the chunk
    first_id: int | None = None  # of a chunk that holds a run of ids


def needed_sizes(state: State, rows: np.ndarray, field: str | None) -> np.ndarray:
    """What is needed of these records in their own chunks, or in the field's layer."""
    if field is None:
        return state.chunks.own_sizes(state.records.size[rows], rows)
    return state.chunks.layers[field].size[rows]


def places_of(state: State, rows: np.ndarray, field: str | None) -> tuple[np.ndarray, np.ndarray]:
    """A number for the chunk of each record, or of its field in a layer, and its index in there.

    Runs are numbered by their row, and parts below zero.
    """
    chunks = state.chunks
    if field is not None:
        return chunks.layers[field].part[rows] - chunks.next_part, chunks.layers[field].index[rows]
    ids = state.records.table.ids_of(rows)
    numbers = chunks.runs.rows_of(ids)
    inside = ids - chunks.runs.table.ids[numbers]
    if chunks.moved is not None:
        moved = (parts := chunks.moved.part[rows]) != NO_PART
        numbers[moved], inside[moved] = parts[moved] - chunks.next_part, chunks.moved.index[rows[moved]]
    return numbers, inside


def _parts_and_runs(state: State, numbers: np.ndarray) -> tuple[list[Part], np.ndarray]:
    chunks, first_run = state.chunks, int(numbers.searchsorted(0))
    return [chunks.parts[number + chunks.next_part] for number in numbers[:first_run].tolist()], numbers[
        first_run:
    ]


def stored_sizes(state: State, numbers: np.ndarray) -> np.ndarray:
    """The payload bytes of the chunks with these ascending numbers."""
    parts, runs = _parts_and_runs(state, numbers)
    sizes = state.chunks.runs.stored_bytes[runs]
    return np.concatenate([[part.stored_bytes for part in parts], sizes]) if parts else sizes


def keys_of(state: State, numbers: np.ndarray, remember: bool = False) -> list[str]:
    """Of the chunks with these ascending numbers. A read of single records needs many, each time."""
    parts, rows = _parts_and_runs(state, numbers)
    runs = state.chunks.runs
    if not remember:
        return [part.key for part in parts] + runs.keys(rows)
    known = runs.table.local_column("key", object, 0).array()
    if not all(keys := known[rows].tolist()):
        known[rows] = keys = runs.keys(rows)
    return [part.key for part in parts] + keys  # type: ignore[no-any-return]


def locate(state: State, rows: np.ndarray, field: str | None = None) -> list[Located]:
    """The records' own chunks, or else the parts of those records that have this field in a layer."""
    among = None if field is None else np.flatnonzero(state.chunks.layers[field].part[rows] != NO_PART)
    numbers, inside = places_of(state, rows if among is None else rows[among], field)
    distinct, members = _grouped(numbers)
    first_ids = state.chunks.runs.table.ids
    return [
        Located(key, own if among is None else among[own], inside[own], None if n < 0 else first_ids.item(n))
        for key, n, own in zip(keys_of(state, distinct), distinct.tolist(), members, strict=True)
    ]


def bounds_of_runs(ordered: np.ndarray) -> np.ndarray:
    """Where each run of equal values starts, and where the last ends."""
    changes = np.ones(len(ordered) + 1, bool)
    changes[1:-1] = ordered[1:] != ordered[:-1]
    return changes.nonzero()[0]


def _grouped(values: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each distinct value, and the indices at which it stands."""
    if len(values) and not np.count_nonzero(values != values[0]):
        return values[:1], [np.arange(len(values))]
    order = np.argsort(values, kind="stable")
    bounds = bounds_of_runs(values[order])
    return values[order[bounds[:-1]]], [order[a:b] for a, b in itertools.pairwise(bounds.tolist())]
