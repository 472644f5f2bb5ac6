"""Columns with a checksum for each record, so that one can be read without the rest of its chunk.

The checksums lie among the raw bytes, where the description points to nothing, so release 0.1.0 skips them.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from rollstore._format import codec
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT
from rollstore._records.values import Path, size_of

CHECKSUM_BYTES = 4
LEAST_BYTES = 8 << 10
"""A smaller chunk is as cheap to load as a part of it."""
_NARROW, _SHARE_OF_COPIES = 8, 16
_WIDE_ROW = 1 << 10


def digest(data: Any, seed: int = 0) -> int:
    """The lower 32 bits of XXH3."""
    return xxh3_64_intdigest(data, seed) & 0xFFFFFFFF


def seed_of(key: str, head: Sequence[Any]) -> int:
    """Ties a record to its chunk's key, and to all that stands before the raw bytes."""
    return zlib.crc32(b"".join([key.encode(), *head]))


def array_checksum(key_seed: int, offset: int, data: Any) -> bytes:
    """Stands before an array in a column of objects."""
    return digest(data, key_seed + offset).to_bytes(CHECKSUM_BYTES, "little")


def row_checksums(rows: np.ndarray, seeds: Any, indices: np.ndarray) -> np.ndarray:
    """`rows` has the bytes of each record in the columns that are arrays, side by side."""
    count, width = rows.shape
    each = rows.view(f"V{width}")[:, 0].tolist() if 0 < width < _WIDE_ROW else rows
    digests = np.fromiter(map(xxh3_64_intdigest, each), np.uint64, count).view(np.int64)
    return (digests + seeds + indices).astype("<u4")  # type: ignore[no-any-return]


class Order(NamedTuple):
    """The indices of the columns that have bytes, in the order in which a record's checksum covers them."""

    copied: list[int]  # their values stand again after the checksum, which saves a reader a range each
    apart: list[int]


@functools.lru_cache(maxsize=256)
def order_of(widths: tuple[int, ...]) -> Order:
    """From the bytes of one value in each column, which are 0 for objects."""
    order, room = Order([], []), sum(widths) // _SHARE_OF_COPIES
    for index, width in enumerate(widths):
        if 0 < width <= min(room, _NARROW):
            order.copied.append(index)
            room -= width
        elif width:
            order.apart.append(index)
    return order


def _widths(records: ColumnSet) -> tuple[int, ...]:
    columns = records.columns.values()
    return tuple([0 if c.kind == OBJECT else c.values.nbytes // records.length for c in columns])


def reserved_bytes(records: ColumnSet) -> int:
    """At the start of the raw bytes."""
    widths = _widths(records)
    return records.length * (CHECKSUM_BYTES + sum(widths[index] for index in order_of(widths).copied))


def are_worthwhile(records: ColumnSet) -> bool:
    """Judged by the first record."""
    size = 0
    for column in records.columns.values() if records.length > 1 else ():
        size += size_of(column.values[0]) * records.length if column.kind == OBJECT else column.values.nbytes
    return size >= LEAST_BYTES


def encode_parts(records: ColumnSet, key: str) -> list[Any]:
    """As the codec's. `add_row_checksums` must follow, once all that goes before them is known."""
    before = functools.partial(array_checksum, seed_of(key, ()))
    return codec.encode_parts(records.columns, records.length, reserved_bytes(records), before)


def add_row_checksums(records: ColumnSet, key: str, lead: list[Any], parts: list[Any]) -> list[Any]:
    """The body of a chunk, from what `encode_parts` gave and the bytes that lead up to it."""
    count, head = records.length, [*lead, *parts[:2]]
    order, columns = order_of(_widths(records)), list(records.columns.values())
    arrays = [
        columns[at].values.ravel().view(np.uint8).reshape(count, -1) for at in order.copied + order.apart
    ]
    rows = arrays[0] if len(arrays) == 1 else np.concatenate([np.empty((count, 0), np.uint8), *arrays], 1)
    checksums = row_checksums(rows, seed_of(key, head), np.arange(count)).view(np.uint8).reshape(count, -1)
    return [*head, np.concatenate([checksums, *arrays[: len(order.copied)]], 1).tobytes(), *parts[2:]]


class RowColumn(NamedTuple):
    path: Path
    kind: int
    dtype: Any  # None for objects
    shape: tuple[int, ...]  # of one value

    @property
    def width(self) -> int:
        return 0 if self.kind == OBJECT else int(math.prod(self.shape) * self.dtype.itemsize)


class RowLayout(NamedTuple):
    """What a description says about reading single records. It is unchecked until a row's checksum fits."""

    length: int
    columns: tuple[RowColumn, ...]
    offsets: tuple[int, ...]  # in the raw bytes: of each column, or 0 for objects
    items: dict[Path, list[msgspec.Raw]]  # of each column of objects, still encoded


def layout_in(description: bytes) -> RowLayout:
    """Raises ValueError if it is malformed."""
    length, described = codec.outline(description)
    columns, offsets, items = [], [], {}
    for path, kind, values in described:
        if isinstance(values, list):
            count, items[path] = len(values), values
            columns.append(RowColumn(path, kind, None, ()))
            offsets.append(0)
        else:
            dtype, (count, *shape), offset = values
            columns.append(RowColumn(path, kind, dtype, tuple(shape)))
            offsets.append(offset)
        if count != length:
            raise ValueError(f"column {path!r} is malformed")
    return RowLayout(length, tuple(columns), tuple(offsets), items)
