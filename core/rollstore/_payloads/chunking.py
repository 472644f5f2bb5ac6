"""Cuts records into chunks, and finds them there again."""

from typing import NamedTuple

import numpy as np

from rollstore._format.state.chunks import CHUNK_BYTES, NO_PART, Pointers
from rollstore._format.state.state import State
from rollstore._records.column_set import ColumnSet

_CHUNK_RECORDS = 4096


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


class Located(NamedTuple):
    """Some of the rows that were asked for, which all lie in one chunk."""

    key: str
    among: np.ndarray  # their indices among the rows
    inside: np.ndarray  # their indices in the chunk
    first_id: int | None = None  # of a chunk that holds a run of ids


def locate(state: State, rows: np.ndarray) -> list[Located]:
    chunks, among = state.chunks, np.arange(len(rows))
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
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()] if len(values) else []
    return ordered[starts], [order[a:b] for a, b in zip(starts, [*starts[1:], None], strict=False)]
