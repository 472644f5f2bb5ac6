"""A buffer in this process's memory."""

from collections.abc import Mapping, Sequence

from rollstore import Backend, Chunk


class QueueBackend(Backend):
    """Each handle gets a new, empty one.

    As it is private, the engine holds the records itself and wakes waiting threads and coroutines
    directly. The methods are the contract at its plainest, for subclasses that share their storage.
    """

    sharing = "private"

    def __init__(self, path: str, name: str, *, create: bool = True) -> None:
        super().__init__(path, name)
        self._log: dict[int, bytes] = {}
        self._chunks: dict[str, bytes] = {}

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        self._chunks.update({key: chunk.to_bytes(key) for key, chunk in chunks.items()})
        position = next(reversed(self._log), 0) + 1
        self._log[position] = header
        return position

    def headers(self, start: int, limit: int) -> list[tuple[int, bytes]]:
        first = max(start, next(iter(self._log), 1))
        return [
            (position, self._log[position])
            for position in range(first, first + limit)
            if position in self._log
        ]

    def load(self, keys: Sequence[str]) -> list[Chunk | None]:
        return [Chunk.from_bytes(key, self._chunks[key]) if key in self._chunks else None for key in keys]

    def trim(self, position: int) -> None:
        for old in [each for each in list(self._log)[:-1] if each < position]:
            del self._log[old]

    def drop(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._chunks.pop(key, None)

    def chunk_keys(self) -> list[str]:
        return list(self._chunks)

    def destroy(self) -> None:
        self._log.clear()
        self._chunks.clear()
