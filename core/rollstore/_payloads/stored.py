"""The payloads of a buffer in storage. They lie in chunks, and are read through a cache of bounded size."""

from collections.abc import Container, Iterator

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._format.entries import Entry, Write
from rollstore._format.state.state import State
from rollstore._payloads.chunking import Located, chunk_lengths, locate, split
from rollstore._payloads.interface import MissingChunk, Payloads
from rollstore._payloads.pools import NOT_HELD, Pools
from rollstore._records.column_set import ColumnSet
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.chunk import Chunk, content_of
from rollstore._tables.table import GONE, Rows, as_run, listed

_RECENT_CHUNKS = 8
_CHUNKS_PER_LOAD = 64  # bounds the memory of a read beyond the cache


class StoredPayloads(Payloads):
    """When the cache is full, other records are read from storage each time. For random reads, no other
    policy hits more often."""

    def __init__(self, state: State, backend: Backend, caller: Caller, cache_bytes: int, lends: bool) -> None:
        self._state, self._backend, self._caller = state, backend, caller
        self.cache = Pools(state.records.table, lends)
        self._room = self._cache_bytes = cache_bytes
        self._recent: dict[str, ColumnSet] = {}  # so that small reads in order load each chunk once

    def attach(self, state: State) -> None:
        self._state = state
        self.cache.attach(state.records.table)

    def put(self, entry: Entry, batch: ColumnSet) -> list[Chunk]:
        assert isinstance(entry, Write)
        entry.chunks = chunk_lengths(len(batch), entry.sizes)
        return [Chunk(part) for part in split(batch, entry.chunks)]

    def release(self, rows: Rows) -> None:
        if self.cache.slot.values is not None:
            held = listed(rows)[self.cache.slot[rows] != NOT_HELD]
            if len(held):
                self.cache.release(held)
                self._room += self._state.records.size.total(held)

    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        absent = self.cache.slot[rows] == NOT_HELD
        if not np.count_nonzero(absent):
            return self.cache.take(rows, fields)
        parts, indices = [], []
        if not absent.all():
            indices.append(np.flatnonzero(~absent))
            parts.append(self.cache.take(rows[indices[0]], fields))
        wanted = np.flatnonzero(absent)
        for located, chunk in self.loaded(locate(self._state, rows[wanted])):
            if cache:
                self._keep(chunk, located, rows[wanted[located.among]])
            parts.append(chunk.only(fields).take(as_run(located.inside)).copy())
            indices.append(wanted[located.among])
        return ColumnSet.in_order(parts, indices)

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
                if isinstance(content := content_of(chunk), ColumnSet):
                    found[key] = content
                    if len(content) > 1:
                        self._recent[key] = content
            self._recent = dict(list(self._recent.items())[-_RECENT_CHUNKS:])
        return [found.get(key) for key in keys]

    def _keep(self, chunk: ColumnSet, located: Located, rows: np.ndarray) -> None:
        """Cache the records that were asked for and, where their ids are known, the rest of the chunk."""
        if located.first_id is None:
            rows, firsts = np.unique(rows, return_index=True)
            inside = located.inside[firsts]
        else:
            inside = np.arange(len(chunk))
            rows = self._state.records.table.find(inside + located.first_id)
        new = (rows != GONE) & (self.cache.slot[rows] == NOT_HELD)
        size = self._state.records.size.total(rows[new])
        if new.any() and size < self._room:
            self._room -= size
            self.cache.put(rows[new], chunk.take(as_run(inside[new])), None, self._cache_bytes)
