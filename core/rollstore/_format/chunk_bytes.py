"""What a chunk can hold, and its bytes."""

import struct
from typing import NamedTuple

from rollstore._base.errors import CorruptionError
from rollstore._format import codec, envelope
from rollstore._records.column_set import ColumnSet

_RECORDS, _BOOKKEEPING, _FIELD_VALUES = b"R", b"B", b"F"
_START = struct.Struct("<Q")


class FieldValues(NamedTuple):
    """One top-level field of some records. A backend sees no records in it, and keeps its bytes."""

    values: ColumnSet
    start: int  # the index of the first of them in their entry, by which salvage can match them up


Content = ColumnSet | FieldValues | bytes
"""Records, a field of some, or a piece of a checkpoint."""


def encode(content: Content, key: str) -> bytes:
    """The chunk's bytes, with a checksum that ties them to its key."""
    if isinstance(content, bytes):
        return envelope.seal([_BOOKKEEPING, content], key)
    if isinstance(content, FieldValues):
        columns = codec.encode_parts(content.values.columns, content.values.length)
        return envelope.seal([_FIELD_VALUES, _START.pack(content.start), *columns], key, version=2)
    return envelope.seal([_RECORDS, *codec.encode_parts(content.columns, content.length)], key)


def decode(data: bytes, key: str) -> Content:
    """Raises CorruptionError if the bytes are damaged, or belong to another key."""
    body = envelope.unseal(data, f"chunk {key}", key)
    if body[:1] == _BOOKKEEPING:
        return bytes(body[1:])
    try:
        of_a_field = body[:1] == _FIELD_VALUES
        records = ColumnSet(*codec.decode(body[1 + _START.size * of_a_field :]))
        if records.length > codec.MOST_RECORDS:
            raise ValueError(f"it claims {records.length} records")
    except ValueError as error:
        raise CorruptionError(f"chunk {key} is malformed: {error}") from error
    return FieldValues(records, *_START.unpack_from(body, 1)) if of_a_field else records


def values_in(content: Content | None) -> ColumnSet | None:
    """The records or the field's values; None for anything else."""
    return (
        content.values
        if isinstance(content, FieldValues)
        else None
        if isinstance(content, bytes)
        else content
    )
