"""The payloads of a buffer in storage. They lie in chunks, and are read through caches of bounded size."""

import contextlib
from collections.abc import Container, Iterator

import numpy as np

from rollstore._format.entries import Entry, Write
from rollstore._format.entries_2 import Update, extended
from rollstore._format.packed import Packed
from rollstore._format.row_checksums import LEAST_BYTES
from rollstore._format.state.chunks import NO_PART
from rollstore._format.state.state import State
from rollstore._payloads import chunking
from rollstore._payloads.cache import Cache, Room
from rollstore._payloads.chunk_loading import RECENT_CHUNKS, ChunkLoader, Loaded, copied_from
from rollstore._payloads.chunking import Located, locate, needed_sizes
from rollstore._payloads.interface import Payloads
from rollstore._payloads.row_reading import FEW, RowReader, Wanted
from rollstore._records.column_set import ColumnSet, Matching
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.chunk import Chunk
from rollstore._tables.table import GONE, Rows, as_run


class StoredPayloads(Payloads):
    """A record is what its own chunk holds, with the fields that lie in layers put over that."""

    def __init__(self, state: State, backend: Backend, caller: Caller, cache_bytes: int, lends: bool) -> None:
        self._state, self._backend = state, backend
        self._chunks, self._rows = ChunkLoader(backend, caller), RowReader(backend, caller)
        self._room, self._lends = Room(cache_bytes), lends
        self._caches: dict[str | None, Cache] = {}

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
        framing = self._state.settings.framing
        if isinstance(entry, Update):
            parts = [part for field in entry.fields for part in chunking.cut_field(batch, field, framing)]
            return entry, list(map(Chunk, parts))
        assert isinstance(entry, Write)
        sizes, layered = entry.sizes, list[Chunk]()
        # Format 1 has no layers. For images it is worth an upgrade, but only of a buffer that is still empty.
        if self._state.format > 1 or not self._state.next_id:
            least = chunking.HEAVY_BYTES if self._state.format > 1 else chunking.LEAST_HEAVY_BYTES
            if heavy := chunking.heavy_fields(batch, sizes, least, self._backend, framing):
                batch, sizes, parts = chunking.cut_heavy(batch, sizes, heavy, framing)
                entry, layered = extended(entry), list(map(Chunk, parts))
                entry.heavy = heavy
        entry.chunks, own = chunking.cut(batch, sizes, framing if self._backend.keeps_bytes else None)
        return entry, [*map(Chunk, own), *layered]

    def patch(self, rows: np.ndarray, among: np.ndarray, fields: list[str]) -> None:
        for field in self._caches.keys() & set(fields):
            self._caches[field].release(rows)

    def keep(self, rows: np.ndarray, batch: ColumnSet) -> None:
        sampled = ~self.cache().lacks(rows)
        for field in batch.top_level_names() if self._room.left > 0 else ():
            cache = self.cache(field)
            if len(inside := np.flatnonzero(sampled & cache.lacks(rows))):
                cache.keep(
                    rows[inside], batch.only({field}).take(as_run(inside)), self._state.settings.framing
                )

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
        parts, indices, is_read = [], [], np.zeros(len(rows), bool)
        wanted = cache.lacks(rows).nonzero()[0]
        for among, records in self._single_rows(layer, rows[wanted], fields, keep):
            parts.append(records)
            indices.append(wanted[among])
            is_read[indices[-1]] = True
            if len(among) == len(wanted) and (batch := cache.take_around(rows, fields, indices[0], records)):
                return batch
        wanted = wanted[~is_read[wanted]]
        for located, chunk in self.loaded(locate(self._state, rows[wanted], layer) if len(wanted) else []):
            own = wanted[located.among]
            if not (keep and self._keep_chunk(chunk, located, rows[own], layer)):
                parts.append(copied_from(chunk, located.inside, fields))
                indices.append(own)
                is_read[own] = True
                self._chunks.hold(located.key, chunk)
        if not is_read.all():
            indices.append(np.flatnonzero(~is_read))
            parts.append(cache.take(rows[indices[-1]], fields))
        return ColumnSet.in_order(parts, indices)

    def _single_rows(
        self, layer: str | None, rows: np.ndarray, fields: Container[str] | None, keep: bool
    ) -> Iterator[tuple[np.ndarray, ColumnSet]]:
        """Indices among the rows, with their records, for those that are better read without their chunks."""
        state, framing = self._state, self._state.settings.framing
        skips_frames = False
        if layer is None and fields is not None and framing and state.settings.frames:
            # Units ask for "next" in case it holds flags. If it holds frames too, ranges serve as well.
            skips_frames = not framing.shares_any(Matching(lambda name: name != "next" and name in fields))
        # A read in order soon needs the rest of its chunks, and so does a cache that has room.
        if not (keep or skips_frames) and (len(rows) <= RECENT_CHUNKS or isinstance(as_run(rows), slice)):
            return
        numbers, inside = chunking.places_of(state, rows, layer)
        order = numbers.argsort(kind="stable")
        bounds = chunking.bounds_of_runs(numbers[order])
        firsts = bounds[:-1]
        if not (keep or skips_frames) and len(firsts) <= RECENT_CHUNKS:
            return
        distinct, counts = numbers[order[firsts]], bounds[1:] - firsts
        sizes = chunking.stored_sizes(state, distinct)
        chosen = sizes >= LEAST_BYTES
        if not skips_frames:
            chosen &= FEW * np.add.reduceat(needed_sizes(state, rows[order], layer), firsts) <= sizes
            if keep and np.count_nonzero(small := sizes < self._room.left):
                chosen &= ~small | ((sizes * small).cumsum() >= self._room.left)
        keys = chunking.keys_of(state, distinct[chosen], remember=True)
        if at_hand := self._chunks.at_hand().intersection(keys):
            chosen[chosen.nonzero()] = [key not in at_hand for key in keys]
            keys = [key for key in keys if key not in at_hand]
        if keys:
            order = order[chosen.repeat(counts)]
            wanted = Wanted(keys, sizes[chosen], counts[chosen], inside[order])
            for places, records in self._rows.read(wanted, fields):
                yield order[places], records

    def _keep_chunk(self, chunk: Loaded, located: Located, asked: np.ndarray, layer: str | None) -> bool:
        """Put its records in the cache, and return whether they fitted."""
        if self._room.left <= 0:
            return False
        cache, (rows, inside) = self.cache(layer), self._rows_in(len(chunk), located, asked, layer)
        new = cache.lacks(rows)
        if needed_sizes(self._state, rows[new], layer).sum() >= self._room.left:
            return False
        some = as_run(inside[new])
        values = chunk.values(some) if isinstance(chunk, Packed) else chunk.take(some)
        return cache.keep(rows[new], values, self._state.settings.framing)

    def _rows_in(
        self, length: int, located: Located, rows: np.ndarray, layer: str | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows that were asked for and, where the chunk holds a run of ids, the others in it."""
        table, inside = self._state.records.table, np.arange(length)
        found = table.find(inside + (table.ids[rows[0]] - located.inside[0]))
        pointers = self._state.chunks.moved if layer is None else self._state.chunks.layers[layer]
        if located.first_id is None and pointers is not None:
            found[(pointers.part[found] != pointers.part[rows[:1]]) | (pointers.index[found] != inside)] = (
                GONE
            )
            found[located.inside] = rows
        return found[found != GONE], inside[found != GONE]

    def loaded(self, wanted: list[Located]) -> Iterator[tuple[Located, Loaded]]:
        """Each with its whole chunk."""
        return self._chunks.load(wanted, may_be_large=bool(self._state.settings.frames))

    def one_read(self) -> contextlib.AbstractContextManager[None]:
        return self._chunks.holding()
