"""Cuts writes into chunks, and reads payloads back through a cache of bounded size."""

from collections.abc import Container

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._batches.batch import Batch
from rollstore._format.state.state import State
from rollstore._payloads.memory import NOT_HELD, Pools, in_order, narrowed
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Storage
from rollstore._tables.table import GONE, Rows, as_run, listed

# Small enough that one record is cheap to load, large enough that a chunk's own cost is small.
CHUNK_BYTES = 256 << 10
_CHUNK_RECORDS = 4096
_RECENT_CHUNKS = 8
_CHUNKS_PER_LOAD = 64  # bounds the memory of a read beyond the cache


class MissingChunk(Exception):
    def __init__(self, key: str, ids: np.ndarray) -> None:
        self.key, self.ids = key, ids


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


def split(batch: Batch, lengths: list[int]) -> list[Batch]:
    if len(lengths) == 1:
        return [batch]
    payload, ends = Batch._of(batch._columns, len(batch)), np.cumsum(lengths).tolist()
    return [payload._take(slice(end - length, end)) for length, end in zip(lengths, ends, strict=True)]


class Loader:
    """A full cache admits nothing until records leave. For random reads no other policy hits more often."""

    def __init__(self, backend: Backend, storage: Storage, pools: Pools, cache_bytes: int) -> None:
        self._backend, self._storage, self._pools = backend, storage, pools
        self._room = self._cache_bytes = cache_bytes
        self._recent: dict[str, Batch] = {}  # so that small reads in order load each chunk once

    def forget(self, state: State, rows: Rows) -> None:
        if self._pools.slot.values is not None:
            held = listed(rows)[self._pools.slot[rows] != NOT_HELD]
            if len(held):
                self._pools.release(held)
                self._room += state.records.size.total(held)

    def payloads(self, state: State, rows: np.ndarray, cache: bool, only: Container[str] | None) -> Batch:
        absent = self._pools.slot[rows] == NOT_HELD
        if not np.count_nonzero(absent):
            return self._pools.take(rows, only)
        parts, places = [], []
        if not absent.all():
            places.append(np.flatnonzero(~absent))
            parts.append(self._pools.take(rows[places[0]], only))
        wanted = np.flatnonzero(absent)
        ids = state.records.table.ids_of(rows[wanted])
        chunk_rows = state.chunks.rows_of(ids)
        order = np.argsort(chunk_rows, kind="stable")
        wanted, ids, chunk_rows = wanted[order], ids[order], chunk_rows[order]
        bounds = [0, *(np.flatnonzero(chunk_rows[1:] != chunk_rows[:-1]) + 1).tolist(), len(ids)]
        chunk_rows = chunk_rows[bounds[:-1]]
        keys, first_ids = state.chunks.keys(chunk_rows), state.chunks.table.ids[chunk_rows].tolist()
        for start in range(0, len(keys), _CHUNKS_PER_LOAD):
            loaded = self._load(keys[start : start + _CHUNKS_PER_LOAD])
            for index, chunk in enumerate(loaded, start):
                own = slice(bounds[index], bounds[index + 1])
                inside = ids[own] - first_ids[index]
                if chunk is None:
                    raise MissingChunk(keys[index], ids[own])
                if inside.max() >= len(chunk):
                    raise CorruptionError(f"{self._storage.label}: chunk {keys[index]} lacks records")
                if cache:
                    self._admit(state, chunk, first_ids[index])
                parts.append(narrowed(chunk, only)._take(as_run(inside))._copy())
                places.append(wanted[own])
        return in_order(parts, places)

    def _load(self, keys: list[str]) -> list[Batch | None]:
        found = {key: self._recent[key] for key in keys if key in self._recent}
        if missing := [key for key in keys if key not in found]:
            for key, chunk in zip(missing, self._storage.call(self._backend.load, missing), strict=True):
                if chunk is not None and isinstance(chunk._content, Batch):
                    found[key] = chunk._content
                    if len(chunk._content) > 1:
                        self._recent[key] = chunk._content
            self._recent = dict(list(self._recent.items())[-_RECENT_CHUNKS:])
        return [found.get(key) for key in keys]

    def _admit(self, state: State, chunk: Batch, first_id: int) -> None:
        rows = state.records.table.find(np.arange(first_id, first_id + len(chunk)))
        inside = np.flatnonzero((rows != GONE) & (self._pools.slot[rows] == NOT_HELD))
        size = state.records.size.total(rows[inside])
        if len(inside) and size < self._room:
            self._room -= size
            self._pools.put(rows[inside], chunk._take(as_run(inside)), None, self._cache_bytes)
