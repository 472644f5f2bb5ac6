"""The columns of a batch as bytes, for a message or for shared memory. They are never stored.

Unlike the stored codec, it aligns arrays so that they can be used where they lie, and it puts vectors of one
dtype, such as tokens, end to end, which is ten times cheaper than describing each.
"""

import functools
import itertools
import math
import struct
from collections.abc import Container
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from rollstore._format import codec
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import ARRAY, OBJECT, PYTHON, Column, Columns, are_large_and_alike, objects
from rollstore._records.dtypes import dtype_name, named_dtype
from rollstore._records.values import Path

ALIGNMENT = 16
_PADDING = [bytes(count) for count in range(ALIGNMENT)]
_HEAD = struct.Struct("<QQ")  # records, and bytes of the description
_VECTORS, _ENCODED = OBJECT + 1, OBJECT + 2  # the two forms of a column of objects
_CACHED_DESCRIPTION_BYTES = 4096
_Natural = Annotated[int, msgspec.Meta(ge=0)]
_decode = msgspec.msgpack.Decoder(list[tuple[Path, _Natural, str, tuple[_Natural, ...]]]).decode


class Parts:
    """Pieces of memory that are to lie end to end."""

    __slots__ = ("pieces", "size")

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.size = 0

    def add(self, pieces: list[Any], size: int) -> int:
        """Returns the offset of the first. The next to be added is aligned."""
        offset, padding = self.size, -size % ALIGNMENT
        self.pieces += pieces
        if padding:
            self.pieces.append(_PADDING[padding])
        self.size += size + padding
        return offset

    def add_array(self, array: np.ndarray) -> int:
        if not (size := array.nbytes):
            return self.size
        return self.add([_as_buffer(array)], size)


def _as_buffer(array: np.ndarray) -> np.ndarray:
    plain = array.flags.c_contiguous and array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1
    return array if plain else np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _vectors_in(column: Column) -> list[np.ndarray] | None:
    vectors: list[np.ndarray] = column.values.tolist()
    if not vectors or type(vectors[0]) is not np.ndarray:
        return None
    dtype = vectors[0].dtype
    strides = (dtype.itemsize,)
    if dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        return None
    alike = all(
        type(each) is np.ndarray and each.dtype is dtype and each.strides == strides for each in vectors
    )
    return vectors if alike else None


def pack(batch: ColumnSet) -> Parts:
    """Without the metadata. Arrays are not copied."""
    body, described = Parts(), []
    for path, column in batch.columns.items():
        values = column.values
        if column.kind != OBJECT:
            described.append((path, column.kind, dtype_name(values.dtype), values.shape[1:]))
            body.add_array(values)
        elif are_large_and_alike(arrays := values.tolist()):
            described.append((path, ARRAY, dtype_name(arrays[0].dtype), arrays[0].shape))
            body.add(list(map(_as_buffer, arrays)), len(arrays) * arrays[0].nbytes)
        elif vectors := _vectors_in(column):
            ends = np.fromiter(itertools.accumulate(map(len, vectors)), np.int64, len(vectors))
            described.append((path, _VECTORS, vectors[0].dtype.str, (int(ends[-1]),)))
            body.add_array(ends)
            body.add(vectors, int(ends[-1]) * vectors[0].itemsize)
        else:
            pieces = codec.encode_parts({path: column}, batch.length)
            described.append((path, _ENCODED, "|u1", (size := sum(map(len, pieces)),)))
            body.add(pieces, size)
    description, whole = msgspec.msgpack.encode(described), Parts()
    whole.add([_HEAD.pack(batch.length, len(description)), description], _HEAD.size + len(description))
    whole.add(body.pieces, body.size)
    return whole


class _Place(NamedTuple):
    path: Path
    form: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _places(description: bytes, length: int) -> tuple[list[_Place], int, bool]:
    """Also where the last ends, and whether one path leads into another."""
    places, offset = [], _aligned(_HEAD.size + len(description))
    for path, form, name, shape in _decode(description):
        if not path or form == OBJECT or form > _ENCODED or (form == PYTHON and shape):
            raise ValueError(f"column {path!r} is malformed")
        if form > OBJECT and len(shape) != 1:
            raise ValueError(f"column {path!r} is malformed")
        if not (dtype := named_dtype(name)).itemsize:
            raise ValueError(f"column {path!r} has an empty dtype")
        places.append(
            _Place(path, form, dtype, shape := shape if form > OBJECT else (length, *shape), offset)
        )
        offset += _aligned(8 * length) * (form == _VECTORS) + _aligned(math.prod(shape) * dtype.itemsize)
    paths = {place.path for place in places}
    return places, offset, any(path[:end] in paths for path in paths for end in range(1, len(path)))


_cached_places = functools.lru_cache(maxsize=256)(_places)


def unpack(data: memoryview, fields: Container[str] | None = None) -> ColumnSet:
    """All top-level fields, or these. Arrays are views of `data`. Bad bytes raise ValueError."""
    try:
        length, described = _HEAD.unpack_from(data)
        if length > max(codec.MOST_RECORDS, len(data)):  # records may be empty, so nothing else bounds them
            raise ValueError(f"it claims {length} records")
        description = bytes(data[_HEAD.size : _HEAD.size + described])
        find = _cached_places if described < _CACHED_DESCRIPTION_BYTES else _places
        places, end, nested = find(description, length)
        if end > len(data):
            raise ValueError("an array lies outside the data")
        columns: Columns = {}
        for place in places:
            path, form, dtype, shape, offset = place
            if fields is None or path[0] in fields:
                columns[path] = (
                    Column(form, np.ndarray(shape, dtype, data, offset))
                    if form < OBJECT
                    else _objects(data, place, length)
                )
        if nested:
            codec.check_nesting(columns)
        return ColumnSet(columns, length)
    except (struct.error, msgspec.DecodeError, TypeError, KeyError, OverflowError) as error:
        raise ValueError(str(error)) from error


def _objects(data: memoryview, place: _Place, length: int) -> Column:
    if place.form == _ENCODED:
        columns, count = codec.decode(data[place.offset : place.offset + place.shape[0]])
        if count != length:
            raise ValueError(f"column {place.path!r} is malformed")
        return columns[place.path]
    ends = [0, *np.ndarray(length, np.int64, data, place.offset).tolist()]
    if ends != sorted(ends):  # or a few bytes could stand for many large vectors
        raise ValueError(f"column {place.path!r} is malformed")
    flat = np.ndarray(place.shape, place.dtype, data, place.offset + _aligned(8 * length))
    return objects([flat[start:end] for start, end in itertools.pairwise(ends)], length)
