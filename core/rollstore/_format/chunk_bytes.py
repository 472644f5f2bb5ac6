"""What a chunk can hold, and its bytes."""

import struct
from typing import Any, NamedTuple

import msgspec

from rollstore._base.errors import CorruptionError
from rollstore._format import codec, envelope, packed, row_checksums
from rollstore._format.packed import Forms, Packed
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT
from rollstore._records.frames import Form, framed_in
from rollstore._records.values import Path

_RECORDS, _BOOKKEEPING, _FIELD_VALUES, _PACKED = b"R", b"B", b"F", b"P"
_START, _LENGTH = struct.Struct("<Q"), struct.Struct("<I")
# Of a packed chunk: its start, the forms of its columns of references, and the bytes of its columns.
_decode_preamble = msgspec.msgpack.Decoder(tuple[int | None, list[tuple[Path, Form]], int]).decode


class FieldValues(NamedTuple):
    """One top-level field of some records. A backend sees no records in it, and keeps its bytes."""

    values: ColumnSet
    start: int  # the index of the first of them in their entry, by which salvage can match them up


Content = ColumnSet | FieldValues | bytes
"""Records, a field of some, or a piece of a checkpoint."""


def encode(content: Content | Packed, key: str) -> bytes:
    """The chunk's bytes, with a checksum that ties them to its key."""
    if isinstance(content, bytes):
        return envelope.seal([_BOOKKEEPING, content], key)
    if isinstance(content, Packed):
        return envelope.seal(packed_body(content, key), key, version=2)
    if isinstance(content, FieldValues):
        return envelope.seal(_body([_FIELD_VALUES, _START.pack(content.start)], content.values, key), key, 2)
    return envelope.seal(_body([_RECORDS], content, key), key)


def _body(lead: list[bytes], records: ColumnSet, key: str) -> list[Any]:
    if not row_checksums.are_worthwhile(records):
        return [*lead, *codec.encode_parts(records.columns, records.length)]
    return row_checksums.add_row_checksums(records, key, lead, row_checksums.encode_parts(records, key))


def packed_body(content: Packed, key: str) -> list[Any]:
    """The pieces of the body."""
    parts = row_checksums.encode_parts(content.records, key)
    size = sum(map(len, parts)) + row_checksums.reserved_bytes(content.records)
    preamble = msgspec.msgpack.encode((content.start, list(content.forms.items()), size))
    lead = [_PACKED, _LENGTH.pack(len(preamble)), preamble]
    return [*row_checksums.add_row_checksums(content.records, key, lead, parts), content.frames]


def decode(data: bytes, key: str) -> Content | Packed:
    """Raises CorruptionError if the bytes are damaged, or belong to another key."""
    body = envelope.unseal(data, f"chunk {key}", key)
    if body[:1] == _BOOKKEEPING:
        return bytes(body[1:])
    try:
        if body[:1] == _PACKED:
            return packed_in(body)
        of_a_field = body[:1] == _FIELD_VALUES
        records = _records_in(body[1 + _START.size * of_a_field :], framed=False)
    except ValueError as error:
        raise CorruptionError(f"chunk {key} is malformed: {error}") from error
    return FieldValues(records, *_START.unpack_from(body, 1)) if of_a_field else records


def _records_in(data: memoryview, framed: bool) -> ColumnSet:
    records = ColumnSet(*codec.decode(data, framed))
    if records.length > codec.MOST_RECORDS:
        raise ValueError(f"it claims {records.length} records")
    return records


def packed_in(body: memoryview) -> Packed:
    """The reverse of `packed_body`. Raises ValueError for bad bytes."""
    at = _columns_start(body)
    start, forms, size = _preamble_in(body[:at])
    records = _records_in(body[at : at + size], framed=True)
    packed.check_columns(forms, records.length, {path: c.layout() for path, c in records.columns.items()})
    packed.check_singles(framed_in([c.values.tolist() for c in records.columns.values() if c.kind == OBJECT]))
    return Packed(records, forms, body[at + size :], start)


def _columns_start(body: bytes | memoryview) -> int:
    if body[:1] == _PACKED:
        return 1 + _LENGTH.size + int.from_bytes(body[1 : 1 + _LENGTH.size], "little")
    return 1 + _START.size * (body[:1] == _FIELD_VALUES)


def _preamble_in(lead: bytes | memoryview) -> tuple[int | None, Forms, int]:
    try:
        start, forms, size = _decode_preamble(lead[1 + _LENGTH.size :])
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
    if not (0 <= size < 2**62 and 0 <= (start or 0) < 2**62):
        raise ValueError("a size is out of range")
    return start, dict(forms), size


class Head(NamedTuple):
    """The start of a chunk, up to its raw bytes. Offsets count from the chunk's first byte."""

    description: bytes
    seed: int
    raw_at: int
    forms: Forms
    frames_at: int | None  # None unless it is packed


def head_size(first_bytes: bytes) -> int:
    """As far as these bytes tell. If it is more than they are, ask again with that many."""
    at = envelope.BODY_AT + _columns_start(memoryview(first_bytes)[envelope.BODY_AT :])
    return at + _LENGTH.size + int.from_bytes(first_bytes[at : at + _LENGTH.size], "little")


def head_in(first_bytes: bytes, key: str) -> Head:
    """From at least `head_size` bytes. Raises ValueError if they are malformed."""
    raw_at = head_size(first_bytes)
    body = first_bytes[envelope.BODY_AT : raw_at]
    at = _columns_start(body)
    head = Head(body[at + _LENGTH.size :], row_checksums.seed_of(key, [body]), raw_at, {}, None)
    if body[:1] != _PACKED:
        return head
    _, forms, size = _preamble_in(body[:at])
    return head._replace(forms=forms, frames_at=envelope.BODY_AT + at + size)


def plain(content: Content | Packed | None) -> Content | None:
    """With its frames put together. That may raise a CorruptionError."""
    if not isinstance(content, Packed):
        return content
    values = content.values(slice(None)) if content.source is None else content.source
    return values if content.start is None else FieldValues(values, content.start)


def values_in(content: Content | Packed | None) -> ColumnSet | None:
    """The records or the field's values; None for anything else."""
    content = plain(content)
    return (
        content.values
        if isinstance(content, FieldValues)
        else None
        if isinstance(content, bytes)
        else content
    )
