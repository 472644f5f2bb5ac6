"""The piece of data that a backend stores under one key."""

from collections.abc import Iterable
from typing import Any

from rollstore._batches.batch import Batch, columns_of
from rollstore._format import chunk_bytes
from rollstore._format.chunk_bytes import Content
from rollstore._format.packed import Packed
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import columns_of_records, records_of
from rollstore._records.sizes import NO_LIMITS


class Chunk:
    """Some records, or a piece of Rollstore's own bookkeeping.

    A byte store keeps `to_bytes()`. A store that keeps records readable keeps `records()`, and the bytes
    of the chunks that have none.
    """

    __slots__ = ("_content",)

    def __init__(self, content: Batch | Content | Packed) -> None:
        self._content = columns_of(content) if isinstance(content, Batch) else content

    @classmethod
    def from_records(cls, records: Iterable[Any]) -> "Chunk":
        """The reverse of `records`."""
        listed = list(records)
        return cls(ColumnSet(columns_of_records(listed, NO_LIMITS), len(listed)))

    @classmethod
    def from_bytes(cls, key: str, data: bytes) -> "Chunk":
        """The reverse of `to_bytes`. Raises CorruptionError if the bytes are damaged or another key's."""
        return cls(chunk_bytes.decode(data, key))

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        Chunk.__init__(self, state[1]["_content"])  # in a pickle of release 0.1.0 it is a Batch

    def records(self) -> list[dict[str, Any]]:
        """The records in order; none for bookkeeping. They may share memory with the writer's arrays."""
        content = self._content
        if isinstance(content, Packed) and content.start is None:
            content = chunk_bytes.values_in(content) or b""
        return records_of(content.columns, content.length) if isinstance(content, ColumnSet) else []

    def to_bytes(self, key: str) -> bytes:
        """The chunk with a checksum that ties it to its key."""
        return chunk_bytes.encode(self._content, key)


def content_of(chunk: Chunk | None) -> Content | None:
    """Raises CorruptionError if its frames make no sense."""
    return chunk_bytes.plain(stored_content_of(chunk))


def stored_content_of(chunk: Chunk | None) -> Content | Packed | None:
    """With its frames as they are stored."""
    return None if chunk is None else chunk._content  # noqa: SLF001 (hidden from backends)
