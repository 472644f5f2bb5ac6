"""The small chunks that a server has just stored. Its clients will soon read them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT
from rollstore._storage.backend import Backend
from rollstore._storage.chunk import Chunk, stored_content_of

_MOST_BYTES = 32 << 20
_MOST_CHUNK_BYTES = 64 << 10  # for larger ones, the fixed cost of a load matters little
_BYTES_PER_COLUMN = 300  # of its objects


class FreshChunks:
    """Stands in for the backend. It keeps a chunk until its first load. When full, it keeps the oldest."""

    def __init__(self, backend: Backend, cache_bytes: int) -> None:
        self._backend, self._room = backend, min(cache_bytes, _MOST_BYTES)
        self._kept: dict[str, tuple[Chunk, int]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def keep(self, chunks: Mapping[str, Chunk]) -> None:
        for key, chunk in chunks.items():
            if type(records := stored_content_of(chunk)) is ColumnSet and key not in self._kept:
                columns = records.columns
                size = sum([column.values.nbytes + _BYTES_PER_COLUMN for column in columns.values()])
                is_plain = all(column.kind != OBJECT for column in columns.values())
                if is_plain and 0 < size <= min(self._room, _MOST_CHUNK_BYTES):
                    copies = {path: column.copy() for path, column in columns.items()}
                    self._kept[key] = (Chunk(ColumnSet(copies, records.length)), size)
                    self._room -= size

    def _take(self, key: str) -> Chunk | None:
        chunk, size = self._kept.pop(key, (None, 0))
        self._room += size
        return chunk

    def forget(self, keys: Iterable[str] | None = None) -> None:
        """These, or else all."""
        for key in list(self._kept) if keys is None else keys:
            self._take(key)

    def load(self, keys: Sequence[str]) -> Sequence[Chunk | None]:
        found = {key: self._take(key) for key in dict.fromkeys(keys)}
        if missing := [key for key, chunk in found.items() if chunk is None]:
            found.update(zip(missing, self._backend.load(missing), strict=True))
        return [found[key] for key in keys]
