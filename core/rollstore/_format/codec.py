"""Columns as bytes: a length, a MessagePack description, then the raw bytes of the arrays.

Decoding builds only arrays and plain values. docs/formats.md has the layout.
"""

import math
import struct
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from rollstore._records.columns import OBJECT, PYTHON, Column, Columns, objects
from rollstore._records.dtypes import dtype_name, named_dtype
from rollstore._records.values import MISSING

MOST_RECORDS = 1 << 20
"""In one stored chunk. Records without fields take no bytes, so nothing else would bound them."""

_LENGTH = struct.Struct("<I")
_COMPLEX = struct.Struct("<dd")
_ARRAY_EXT, _SCALAR_EXT, _MISSING_EXT, _COMPLEX_EXT, _BIG_INT_EXT = range(5)

_encode = msgspec.msgpack.encode
_decode_place = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...], int]).decode
_Description = tuple[int, list[tuple[tuple[str, ...], int, Any]]]


def encode(columns: Columns, length: int) -> bytes:
    """The columns as one `bytes`."""
    return b"".join(encode_parts(columns, length))


def encode_parts(columns: Columns, length: int) -> list[Any]:
    """The pieces of the encoding, so that a caller can frame them with one copy."""
    buffers: list[Any] = []
    offset = 0

    def extension(value: Any) -> Ext:
        nonlocal offset
        if value is MISSING:
            return Ext(_MISSING_EXT, b"")
        if type(value) is complex:
            return Ext(_COMPLEX_EXT, _COMPLEX.pack(value.real, value.imag))
        place = _encode((dtype_name(value.dtype), value.shape, offset))
        if value.nbytes:
            buffers.append(value.ravel().view(np.uint8))
            offset += value.nbytes
        return Ext(_ARRAY_EXT if type(value) is np.ndarray else _SCALAR_EXT, place)

    described = [
        [path, column.kind, column.values.tolist() if column.kind == OBJECT else column.values]
        for path, column in columns.items()
    ]
    try:
        description = _encode((length, described), enc_hook=extension)
    except OverflowError:
        buffers, offset = [], 0
        description = _encode((length, _wrap_big_ints(described)), enc_hook=extension)
    return [_LENGTH.pack(len(description)), description, *buffers]


def decode(data: bytes | memoryview) -> tuple[Columns, int]:
    """Columns and their length. Arrays are read-only views of `data`. Bad bytes raise ValueError."""
    view = memoryview(data)

    def extension(code: int, body: memoryview) -> Any:
        if code in (_ARRAY_EXT, _SCALAR_EXT):
            name, shape, offset = _decode_place(body)
            dtype = named_dtype(name)
            if min((offset, *shape)) < 0 or offset + math.prod(shape) * dtype.itemsize > len(raw):
                raise ValueError("an array lies outside the data")
            array = np.ndarray(shape, dtype, raw, offset)
            return array if code == _ARRAY_EXT else array[()]
        if code == _MISSING_EXT:
            return MISSING
        if code == _COMPLEX_EXT:
            return complex(*_COMPLEX.unpack(body))
        if code == _BIG_INT_EXT:
            return int.from_bytes(body, "little", signed=True)
        raise ValueError(f"unknown extension {code}")

    try:
        end = _LENGTH.size + _LENGTH.unpack_from(view)[0]
        raw = view[end:]
        length, described = msgspec.msgpack.decode(
            view[_LENGTH.size : end], type=_Description, ext_hook=extension
        )
        if length < 0:
            raise ValueError("the length is negative")
        columns = {path: _column(path, kind, values, length) for path, kind, values in described}
        check_nesting(columns)
        return columns, length
    except (struct.error, msgspec.DecodeError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from error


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
