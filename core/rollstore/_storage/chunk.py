"""The piece of data that a backend stores under one key."""

from collections.abc import Iterable
from typing import Any

from rollstore._base.errors import CorruptionError
from rollstore._batches.batch import Batch
from rollstore._format import codec, envelope
from rollstore._records.columns import columns_of_records
from rollstore._records.values import Limits

_RECORDS, _BOOKKEEPING = b"R", b"B"
# Limits guard writes. What was stored under wider ones must still load.
_WIDEST = Limits(depth=200, fields=2**31)


class Chunk:
    """Some records, or a piece of Rollstore's own bookkeeping.

    A byte store keeps `to_bytes()`. A store that keeps records readable keeps `records()`, and the bytes
    of the chunks that have none.
    """

    __slots__ = ("_content",)

    def __init__(self, content: Batch | bytes) -> None:
        self._content = content

    @classmethod
    def from_records(cls, records: Iterable[Any]) -> "Chunk":
        """The reverse of `records`."""
        listed = list(records)
        return cls(Batch._of(columns_of_records(listed, _WIDEST), len(listed)))

    @classmethod
    def from_bytes(cls, key: str, data: bytes) -> "Chunk":
        """The reverse of `to_bytes`. Raises CorruptionError if the bytes are damaged or another key's."""
        body = envelope.unseal(data, f"chunk {key}", key)
        if body[:1] == _BOOKKEEPING:
            return cls(bytes(body[1:]))
        try:
            columns, length = codec.decode(body[1:])
            if length > codec.MOST_RECORDS:
                raise ValueError(f"it claims {length} records")
            return cls(Batch._of(columns, length))
        except ValueError as error:
            raise CorruptionError(f"chunk {key} is malformed: {error}") from error

    def records(self) -> list[dict[str, Any]]:
        """The records in order; none for bookkeeping. They may share memory with the writer's arrays."""
        return [] if isinstance(self._content, bytes) else self._content.records()

    def to_bytes(self, key: str) -> bytes:
        """The chunk with a checksum that ties it to its key."""
        if isinstance(self._content, bytes):
            return envelope.seal([_BOOKKEEPING, self._content], key)
        return envelope.seal([_RECORDS, *codec.encode_parts(self._content._columns, len(self._content))], key)
