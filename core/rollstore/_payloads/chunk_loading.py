"""Loads whole chunks, and remembers those that are likely to be needed again."""

import contextlib
from collections.abc import Container, Iterator

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._format.chunk_bytes import values_in
from rollstore._format.packed import Packed
from rollstore._payloads.chunking import Located
from rollstore._payloads.interface import MissingChunk
from rollstore._records.column_set import ColumnSet
from rollstore._records.sizes import measure, total_bytes
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.chunk import stored_content_of
from rollstore._tables.table import as_run

RECENT_CHUNKS = 8
# These bound the memory of a read beyond the cache.
_CHUNKS_PER_LOAD, _LARGE_CHUNKS_PER_LOAD = 64, 8
_MOST_HELD_BYTES = 256 << 20

Loaded = ColumnSet | Packed


def copied_from(chunk: Loaded, inside: np.ndarray, fields: Container[str] | None) -> ColumnSet:
    if isinstance(chunk, Packed):
        return chunk.values(as_run(inside), fields)
    return chunk.only(fields).take(as_run(inside)).copy()


class ChunkLoader:
    def __init__(self, backend: Backend, caller: Caller) -> None:
        self._backend, self._caller = backend, caller
        self._recent: dict[str, Loaded] = {}  # so that small reads in order load each chunk once
        self._held: dict[str, Loaded] = {}
        self._room_to_hold = 0

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Inside it, what is given to `hold` is not loaded again."""
        self._room_to_hold = _MOST_HELD_BYTES
        try:
            yield
        finally:
            self._held, self._room_to_hold = {}, 0

    def hold(self, key: str, chunk: Loaded) -> None:
        if self._room_to_hold > 0 and key not in self._held:
            records, frames = (chunk.records, chunk.frames) if isinstance(chunk, Packed) else (chunk, b"")
            self._held[key] = chunk
            self._room_to_hold -= total_bytes(measure(records), len(records)) + len(frames)

    def at_hand(self) -> set[str]:
        return self._recent.keys() | self._held.keys()

    def load(self, wanted: list[Located], may_be_large: bool) -> Iterator[tuple[Located, Loaded]]:
        step = _LARGE_CHUNKS_PER_LOAD if may_be_large else _CHUNKS_PER_LOAD
        for start in range(0, len(wanted), step):
            some = wanted[start : start + step]
            for located, chunk in zip(some, self._load([each.key for each in some]), strict=True):
                if chunk is None:
                    raise MissingChunk(located.key)
                if located.inside.max() >= len(chunk):
                    raise CorruptionError(f"{self._caller.label}: chunk {located.key} lacks records")
                yield located, chunk

    def _load(self, keys: list[str]) -> list[Loaded | None]:
        found = {key: self._recent.get(key) or self._held.get(key) for key in keys}
        if missing := [key for key in keys if found[key] is None]:
            for key, chunk in zip(missing, self._caller.call(self._backend.load, missing), strict=True):
                content = stored_content_of(chunk)
                found[key] = values = content if isinstance(content, Packed) else values_in(content)
                if values is not None and len(values) > 1:
                    self._recent[key] = values
            self._recent = dict(list(self._recent.items())[-RECENT_CHUNKS:])
        return [found[key] for key in keys]
