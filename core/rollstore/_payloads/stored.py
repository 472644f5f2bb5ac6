"""The payloads of a buffer in storage. They lie in chunks, and are read through caches of bounded size."""

from collections.abc import Container, Iterator

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._format.chunk_bytes import values_in
from rollstore._format.entries import Entry, Write
from rollstore._format.entries_2 import Update, extended
from rollstore._format.state.chunks import NO_PART
from rollstore._format.state.state import State
from rollstore._payloads import chunking
from rollstore._payloads.cache import Cache, Room
from rollstore._payloads.chunking import Located, locate
from rollstore._payloads.interface import MissingChunk, Payloads
from rollstore._records.column_set import ColumnSet
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.chunk import Chunk, content_of
from rollstore._tables.table import GONE, Rows, as_run

_RECENT_CHUNKS = 8
_CHUNKS_PER_LOAD = 64  # bounds the memory of a read beyond the cache


class StoredPayloads(Payloads):
    """A record is what its own chunk holds, with the fields that lie in layers put over that."""

    def __init__(self, state: State, backend: Backend, caller: Caller, cache_bytes: int, lends: bool) -> None:
        self._state, self._backend, self._caller = state, backend, caller
        self._room, self._lends = Room(cache_bytes), lends
        self._caches: dict[str | None, Cache] = {}
        self._recent: dict[str, ColumnSet] = {}  # so that small reads in order load each chunk once

    def cache(self, field: str | None = None) -> Cache:
        if field not in self._caches:
            self._caches[field] = Cache(self._state.records.table, self._room, self._lends, field)
        return self._caches[field]

    def attach(self, state: State) -> None:
        seen, self._state = self._state.updates, state
        rows = state.records.table.living()
        missed = rows[state.records.track_updates()[rows] > seen] if state.updates > seen else rows[:0]
        for field, cache in self._caches.items():
            cache.attach(state.records.table)
            if field is not None:
                cache.release(missed)

    def put(self, entry: Entry, batch: ColumnSet) -> tuple[Entry, list[Chunk]]:
        if isinstance(entry, Update):
            return entry, [Chunk(part) for field in entry.fields for part in chunking.cut_field(batch, field)]
        assert isinstance(entry, Write)
        sizes, layered = entry.sizes, list[Chunk]()
        # Format 1 has no layers. For images it is worth an upgrade, but only of a buffer that is still empty.
        if self._state.format > 1 or not self._state.next_id:
            least = chunking.HEAVY_BYTES if self._state.format > 1 else chunking.LEAST_HEAVY_BYTES
            if heavy := chunking.heavy_fields(batch, sizes, least, self._backend):
                batch, sizes, parts = chunking.cut_heavy(batch, sizes, heavy)
                entry, layered = extended(entry), list(map(Chunk, parts))
                entry.heavy = heavy
        entry.chunks = chunking.chunk_lengths(batch.length, sizes)
        return entry, [*map(Chunk, chunking.split(batch, entry.chunks)), *layered]

    def patch(self, rows: np.ndarray, among: np.ndarray, fields: list[str]) -> None:
        for field in self._caches.keys() & set(fields):
            self._caches[field].release(rows)

    def keep(self, rows: np.ndarray, batch: ColumnSet) -> None:
        inside = np.flatnonzero(~self.cache().lacks(rows))  # only what is being sampled
        for field in batch.top_level_names():
            self.cache(field).keep(rows[inside], batch.only({field}), inside)

    def release(self, rows: Rows) -> None:
        for cache in self._caches.values():
            cache.release(rows)

    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        if not (layers := self._state.chunks.layers):
            return self._gather(None, rows, fields, cache)
        masks = {
            name: layer.part[rows] != NO_PART
            for name, layer in layers.items()
            if fields is None or name in fields
        }
        whole = {name for name, mask in masks.items() if mask.all()}
        if isinstance(fields, frozenset) and fields <= whole:
            batch = ColumnSet({}, len(rows))
        else:
            batch = self._gather(None, rows, fields, cache)
        for name, mask in masks.items():
            if mask.any():
                batch = batch.with_field(name, self._gather(name, rows[mask], None, cache), mask)
        return batch

    def _gather(
        self, layer: str | None, rows: np.ndarray, fields: Container[str] | None, keep: bool
    ) -> ColumnSet:
        cache = self.cache(layer)
        if (batch := cache.take_all(rows, fields)) is not None:
            return batch
        parts, indices, wanted = [], [], np.flatnonzero(cache.lacks(rows))
        for located, chunk in self.loaded(locate(self._state, rows[wanted], layer)):
            own = wanted[located.among]
            if not (keep and cache.keep(*self._rows_in(chunk, located, rows[own], layer))):
                parts.append(chunk.only(fields).take(as_run(located.inside)).copy())
                indices.append(own)
        if sum(map(len, indices)) < len(rows):
            indices.append(np.flatnonzero(~cache.lacks(rows)))
            parts.append(cache.pools.take(rows[indices[-1]], fields))
        return ColumnSet.in_order(parts, indices)

    def _rows_in(
        self, chunk: ColumnSet, located: Located, rows: np.ndarray, layer: str | None
    ) -> tuple[np.ndarray, ColumnSet, np.ndarray]:
        """The rows that were asked for and, where the chunk holds a run of ids, the others in it."""
        table, inside = self._state.records.table, np.arange(len(chunk))
        found = table.find(inside + (table.ids[rows[0]] - located.inside[0]))
        pointers = self._state.chunks.moved if layer is None else self._state.chunks.layers[layer]
        if located.first_id is None and pointers is not None:
            found[(pointers.part[found] != pointers.part[rows[:1]]) | (pointers.index[found] != inside)] = (
                GONE
            )
            found[located.inside] = rows
        return found[found != GONE], chunk, inside[found != GONE]

    def loaded(self, wanted: list[Located]) -> Iterator[tuple[Located, ColumnSet]]:
        """Each with its whole chunk."""
        for start in range(0, len(wanted), _CHUNKS_PER_LOAD):
            some = wanted[start : start + _CHUNKS_PER_LOAD]
            for located, chunk in zip(some, self._load([each.key for each in some]), strict=True):
                if chunk is None:
                    raise MissingChunk(located.key)
                if located.inside.max() >= len(chunk):
                    raise CorruptionError(f"{self._caller.label}: chunk {located.key} lacks records")
                yield located, chunk

    def _load(self, keys: list[str]) -> list[ColumnSet | None]:
        found = {key: self._recent[key] for key in keys if key in self._recent}
        if missing := [key for key in keys if key not in found]:
            for key, chunk in zip(missing, self._caller.call(self._backend.load, missing), strict=True):
                if (content := values_in(content_of(chunk))) is not None:
                    found[key] = content
                    if len(content) > 1:
                        self._recent[key] = content
            self._recent = dict(list(self._recent.items())[-_RECENT_CHUNKS:])
        return [found.get(key) for key in keys]
