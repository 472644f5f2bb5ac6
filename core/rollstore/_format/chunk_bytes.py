"""What a chunk can hold, and its bytes."""

from rollstore._base.errors import CorruptionError
from rollstore._format import codec, envelope
from rollstore._records.column_set import ColumnSet

_RECORDS, _BOOKKEEPING = b"R", b"B"

Content = ColumnSet | bytes
"""Records, or a piece of a checkpoint."""


def encode(content: Content, key: str) -> bytes:
    """The chunk's bytes, with a checksum that ties them to its key."""
    if isinstance(content, bytes):
        return envelope.seal([_BOOKKEEPING, content], key)
    return envelope.seal([_RECORDS, *codec.encode_parts(content.columns, content.length)], key)


def decode(data: bytes, key: str) -> Content:
    """Raises CorruptionError if the bytes are damaged, or belong to another key."""
    body = envelope.unseal(data, f"chunk {key}", key)
    if body[:1] == _BOOKKEEPING:
        return bytes(body[1:])
    try:
        records = ColumnSet(*codec.decode(body[1:]))
        if records.length > codec.MOST_RECORDS:
            raise ValueError(f"it claims {records.length} records")
    except ValueError as error:
        raise CorruptionError(f"chunk {key} is malformed: {error}") from error
    return records
