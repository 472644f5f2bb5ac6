"""Columns as bytes: a length, a MessagePack description, then the raw bytes of the arrays.

Decoding builds only arrays and plain values. docs/formats.md has the layout.
"""

import math
import struct
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from rollstore._records.columns import OBJECT, PYTHON, Column, Columns, objects
from rollstore._records.dtypes import dtype_name, named_dtype
from rollstore._records.frames import Form, Framed
from rollstore._records.values import MISSING

MOST_RECORDS = 1 << 20
"""In one stored chunk. Records without fields take no bytes, so nothing else would bound them."""

_LENGTH = struct.Struct("<I")
_COMPLEX = struct.Struct("<dd")
_ARRAY_EXT, _SCALAR_EXT, _MISSING_EXT, _COMPLEX_EXT, _BIG_INT_EXT, _FRAMED_EXT = range(6)
_MALFORMED = (struct.error, msgspec.DecodeError, TypeError, OverflowError, RecursionError)

_Natural = Annotated[int, msgspec.Meta(ge=0)]
_encode = msgspec.msgpack.encode
_decode_place = msgspec.msgpack.Decoder(tuple[str, tuple[_Natural, ...], _Natural]).decode
_Description = tuple[int, list[tuple[tuple[str, ...], int, Any]]]
_decode_outline = msgspec.msgpack.Decoder(tuple[int, list[tuple[tuple[str, ...], int, msgspec.Raw]]]).decode
_decode_items = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_extension = msgspec.msgpack.Decoder(Ext).decode
_decode_framed = msgspec.msgpack.Decoder(tuple[Form, bytes]).decode

Place = tuple[np.dtype[Any], tuple[int, ...], int]
"""Of an array: its dtype, its shape, and its offset in the raw bytes."""
RawBytes = Callable[[int, int], Any]
"""Gives the bytes at an offset and of a size, or None to leave the array out."""


def encode(columns: Columns, length: int) -> bytes:
    """The columns as one `bytes`."""
    return b"".join(encode_parts(columns, length))


def encode_parts(
    columns: Columns, length: int, reserved: int = 0, before: Callable[[int, Any], bytes] | None = None
) -> list[Any]:
    """The pieces of the encoding, so that a caller can frame them with one copy.

    The caller must put `reserved` raw bytes after the first two. `before` gives bytes to stand before each
    array in a column of objects, from its data and the offset at which they will stand.
    """
    buffers: list[Any] = []
    offset = reserved

    def extension(value: Any, is_item: bool = True) -> Ext:
        nonlocal offset
        if value is MISSING:
            return Ext(_MISSING_EXT, b"")
        if type(value) is complex:
            return Ext(_COMPLEX_EXT, _COMPLEX.pack(value.real, value.imag))
        if type(value) is Framed:
            return Ext(_FRAMED_EXT, _encode((value.form, value.numbers.tobytes())))
        start = offset
        if value.nbytes:
            data = value.ravel().view(np.uint8)
            if before and is_item:
                buffers.append(before(offset, data))
                start += len(buffers[-1])
            buffers.append(data)
            offset = start + value.nbytes
        place = _encode((dtype_name(value.dtype), value.shape, start))
        return Ext(_ARRAY_EXT if type(value) is np.ndarray else _SCALAR_EXT, place)

    described = [
        [
            path,
            column.kind,
            column.values.tolist() if column.kind == OBJECT else extension(column.values, False),
        ]
        for path, column in columns.items()
    ]
    kept, offset_of_items = len(buffers), offset
    try:
        description = _encode((length, described), enc_hook=extension)
    except OverflowError:
        buffers, offset = buffers[:kept], offset_of_items
        description = _encode((length, _wrap_big_ints(described)), enc_hook=extension)
    return [_LENGTH.pack(len(description)), description, *buffers]


def decode(data: bytes | memoryview, framed: bool = False) -> tuple[Columns, int]:
    """Columns and their length. Arrays are read-only views of `data`. Bad bytes raise ValueError.

    Only with `framed` may values refer to frames.
    """
    view = memoryview(data)

    def raw_bytes(offset: int, size: int) -> memoryview:
        if offset + size > len(raw):
            raise ValueError("an array lies outside the data")
        return raw[offset : offset + size]

    try:
        end = _LENGTH.size + _LENGTH.unpack_from(view)[0]
        raw = view[end:]
        length, described = msgspec.msgpack.decode(
            view[_LENGTH.size : end], type=_Description, ext_hook=partial(_extension, raw_bytes, framed)
        )
        if length < 0:
            raise ValueError("the length is negative")
        columns = {path: _column(path, kind, values, length) for path, kind, values in described}
        check_nesting(columns)
        return columns, length
    except _MALFORMED as error:
        raise ValueError(str(error)) from error


def outline(description: bytes) -> tuple[int, list[tuple[tuple[str, ...], int, Place | list[msgspec.Raw]]]]:
    """The length, and each column with the place of its array or with its items, which stay encoded."""
    columns: list[Any] = []
    try:
        length, described = _decode_outline(description)
        for path, kind, raw in described:
            values = _decode_items(raw) if kind == OBJECT else _place_in(_decode_extension(raw).data)
            if not path or not 0 <= kind <= OBJECT:
                raise ValueError(f"column {path!r} is malformed")
            columns.append((path, kind, values))
    except _MALFORMED as error:
        raise ValueError(str(error)) from error
    return length, columns


def decode_item(item: msgspec.Raw, raw_bytes: RawBytes, framed: bool) -> Any:
    """One of the items that `outline` gave."""
    try:
        return msgspec.msgpack.decode(item, ext_hook=partial(_extension, raw_bytes, framed))
    except _MALFORMED as error:
        raise ValueError(str(error)) from error


def _place_in(body: Any) -> Place:
    name, shape, offset = _decode_place(body)
    return named_dtype(name), shape, offset


def _extension(raw_bytes: RawBytes, framed: bool, code: int, body: memoryview) -> Any:
    if code in (_ARRAY_EXT, _SCALAR_EXT):
        dtype, shape, offset = _place_in(body)
        if (data := raw_bytes(offset, math.prod(shape) * dtype.itemsize)) is None:
            return None
        array = np.ndarray(shape, dtype, data)
        return array if code == _ARRAY_EXT else array[()]
    if code == _MISSING_EXT:
        return MISSING
    if code == _COMPLEX_EXT:
        return complex(*_COMPLEX.unpack(body))
    if code == _BIG_INT_EXT:
        return int.from_bytes(body, "little", signed=True)
    if code == _FRAMED_EXT and framed:
        form, references = _decode_framed(body)
        return Framed(form, np.frombuffer(references, "<u4").reshape(-1, 3))
    raise ValueError(f"unknown extension {code}")


def _column(path: tuple[str, ...], kind: int, values: Any, length: int) -> Column:
    expected = list if kind == OBJECT else np.ndarray
    if not path or not 0 <= kind <= OBJECT or type(values) is not expected or len(values) != length:
        raise ValueError(f"column {path!r} is malformed")
    if kind == PYTHON and np.ndim(values) != 1:
        raise ValueError(f"column {path!r} is malformed")
    return objects(values, length) if kind == OBJECT else Column(kind, np.asarray(values))


def check_nesting(columns: Columns) -> None:
    """A field may be a value in one record and a mapping in another, but not both in one."""
    for path, column in columns.items():
        for end in range(1, len(path)):
            if path[:end] in columns and (columns[path[:end]].present() & column.present()).any():
                raise ValueError(f"column {path!r} lies inside a value")


def _wrap_big_ints(value: Any) -> Any:
    """MessagePack stops at 64 bits, and its encoder offers no hook for integers."""
    if type(value) is int and not -(2**63) <= value < 2**64:
        return Ext(_BIG_INT_EXT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    if type(value) is list:
        return [_wrap_big_ints(item) for item in value]
    if type(value) is dict:
        return {key: _wrap_big_ints(item) for key, item in value.items()}
    return value
