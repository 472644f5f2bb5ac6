"""Reads single records out of chunks, through `Backend.load_ranges`.

It gives only what passes its checksums. Any other chunk is left to be loaded whole, which tells a damaged
one from one that is missing or has no such checksums.
"""

import functools
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._format import chunk_bytes, codec, packed, row_checksums
from rollstore._format.packed import Forms
from rollstore._format.row_checksums import CHECKSUM_BYTES, RowColumn
from rollstore._payloads.chunking import bounds_of_runs
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, Column, objects
from rollstore._records.frames import framed_in
from rollstore._records.values import Path
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller

_USUAL_HEAD_BYTES = 512
_MOST_HEADS = 1 << 17  # they take about 50 MB, for up to 32 GB of chunks
_ROUNDS_FOR_A_HEAD = 3  # each may reveal that it is longer
FEW = 4
"""A part of a chunk is worth reading if it is at most one in this many of its bytes."""


class Wanted(NamedTuple):
    """Some records of each of some chunks."""

    keys: list[str]
    sizes: np.ndarray  # the payload bytes of the whole chunks
    counts: np.ndarray
    inside: np.ndarray  # the indices of the records, chunk after chunk


class _Shape:
    """What chunks must have in common for their records to be read together."""

    def __init__(self, columns: tuple[RowColumn, ...], forms: Forms, is_packed: bool) -> None:
        self.columns, self.forms, self.is_packed = columns, forms, is_packed
        widths = tuple(column.width for column in columns)
        self.order = order = row_checksums.order_of(widths)
        copied_bytes = CHECKSUM_BYTES + sum(widths[index] for index in order.copied)
        self.widths = np.array([copied_bytes, *(widths[index] for index in order.apart)])  # of a row's ranges
        self.spans, start = [slice(0, 0)] * len(columns), 0  # of the columns in a row's bytes
        for index in order.copied + order.apart:
            self.spans[index] = slice(start, start := start + widths[index])


@functools.lru_cache(maxsize=256)
def _shape(columns: tuple[RowColumn, ...], forms: tuple[Any, ...], is_packed: bool) -> _Shape:
    return _Shape(columns, dict(forms), is_packed)


_usual_layout = functools.lru_cache(maxsize=256)(row_checksums.layout_in)


class _Chunk(NamedTuple):
    key: str
    shape: _Shape
    items: dict[Path, list[Any]]
    seed_and_starts: bytes  # int64s, since these are quick to join
    raw_at: int
    frames_at: int
    most_bytes: int  # that it can have, by what the log says of its records


class _Unreadable(Exception):
    def __init__(self, keys: Iterable[str]) -> None:
        self.keys = set(keys)


class RowReader:
    def __init__(self, backend: Backend, caller: Caller) -> None:
        self._backend, self._caller = backend, caller
        self._known: dict[str, _Chunk | None] = {}  # None for one that must be loaded whole
        self._head_bytes = _USUAL_HEAD_BYTES

    def read(self, wanted: Wanted, fields: Container[str] | None) -> Iterator[tuple[np.ndarray, ColumnSet]]:
        """Places in `wanted.inside`, with their records."""
        chunks, counts = self._chunks(wanted), wanted.counts
        for shape in {chunk.shape for chunk in chunks if chunk}:
            chosen = np.array([chunk is not None and chunk.shape is shape for chunk in chunks])
            while np.count_nonzero(chosen):
                own: list[Any] = list(itertools.compress(chunks, chosen.tolist()))
                places = chosen.repeat(counts).nonzero()[0]
                owners = np.arange(len(own)).repeat(counts[chosen])
                try:
                    records = self._records(own, owners, wanted.inside[places], fields)
                except _Unreadable as unreadable:
                    self._known.update(dict.fromkeys(unreadable.keys))
                    chosen &= [key not in unreadable.keys for key in wanted.keys]
                else:
                    yield places, records
                    break

    def _chunks(self, wanted: Wanted) -> list[_Chunk | None]:
        if len(self._known) > _MOST_HEADS:
            self._known.clear()
        known, parsed = self._known, {}
        if sizes := {key: wanted.sizes.item(at) for at, key in enumerate(wanted.keys) if key not in known}:
            heads = self._heads(sizes)
            for key, size in sizes.items():
                parsed[key] = chunk = _parsed(key, heads[key], size) if key in heads else None
                if chunk is None or not chunk.items:  # with items, the head is too large to keep
                    known[key] = chunk
        return [known.get(key) or parsed.get(key) for key in wanted.keys]

    def _heads(self, sizes: dict[str, int]) -> dict[str, bytes]:
        heads, asked = {}, dict.fromkeys(sizes, self._head_bytes)
        for _ in range(_ROUNDS_FOR_A_HEAD):
            ranges = {key: ([0], [size]) for key, size in asked.items()}
            found, asked = self._caller.call(self._backend.load_ranges, ranges), {}
            for key, data in found.items():
                if (size := chunk_bytes.head_size(data)) <= len(data):
                    heads[key], self._head_bytes = data, max(size + size // 16, _USUAL_HEAD_BYTES)
                elif size * FEW <= sizes[key]:
                    asked[key] = size + CHECKSUM_BYTES
            if not asked:
                break
        return heads

    def _load(self, chunks: list[_Chunk], owners: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> bytes:
        """These ranges, joined. Each row of them has one chunk, which `owners` gives in ascending order."""
        bounds, begins, ends = bounds_of_runs(owners), starts.ravel().tolist(), stops.ravel().tolist()
        firsts, edges = bounds[:-1], bounds * (len(begins) // len(owners))
        spans = itertools.pairwise(edges.tolist())
        keys = [chunks[owner].key for owner in owners[firsts].tolist()]
        ranges = {key: (begins[a:b], ends[a:b]) for key, (a, b) in zip(keys, spans, strict=True)}
        found = self._caller.call(self._backend.load_ranges, ranges)
        pieces = [found.get(key, b"") for key in keys]
        expected = np.add.reduceat((stops - starts).ravel(), edges[:-1]).tolist()
        if (lengths := list(map(len, pieces))) != expected:
            raise _Unreadable(itertools.compress(keys, np.not_equal(lengths, expected)))
        return b"".join(pieces)

    def _pieces(
        self, chunks: list[_Chunk], owners: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> list[memoryview]:
        data = memoryview(self._load(chunks, owners, starts, starts + sizes))
        return [data[start:stop] for start, stop in itertools.pairwise([0, *sizes.cumsum().tolist()])]

    def _records(
        self, chunks: list[_Chunk], owners: np.ndarray, inside: np.ndarray, fields: Container[str] | None
    ) -> ColumnSet:
        shape, rows = chunks[0].shape, self._rows(chunks, owners, inside)
        records = ColumnSet({}, len(rows))
        try:
            for column, span in zip(shape.columns, shape.spans, strict=True):
                if fields is not None and column.path[0] not in fields:
                    continue
                if column.kind == OBJECT:
                    records.columns[column.path] = self._objects(chunks, owners, inside, column)
                else:
                    data = rows[:, span].copy()
                    values = np.ndarray((len(rows), *column.shape), column.dtype, data)
                    records.columns[column.path] = Column(column.kind, values)
            if shape.is_packed:
                records = packed.unpacked(
                    records, shape.forms, owners, functools.partial(self._frames, chunks)
                )
        except (ValueError, CorruptionError):
            raise _Unreadable(chunk.key for chunk in chunks) from None
        return records.take(slice(None)) if chunks[0].items else records  # without absent fields

    def _rows(self, chunks: list[_Chunk], owners: np.ndarray, inside: np.ndarray) -> np.ndarray:
        """The bytes of each record in the columns that are arrays."""
        widths = chunks[0].shape.widths
        own = np.frombuffer(b"".join([chunk.seed_and_starts for chunk in chunks]), np.int64)
        own = own.reshape(len(chunks), -1)[owners]
        starts = own[:, 1:] + inside[:, None] * widths
        data = self._load(chunks, owners, starts, starts + widths)
        checked = np.frombuffer(data, np.uint8).reshape(len(owners), -1)
        checksums, rows = checked[:, :CHECKSUM_BYTES].view("<u4")[:, 0], checked[:, CHECKSUM_BYTES:]
        _refuse(chunks, owners, checksums != row_checksums.row_checksums(rows, own[:, 0], inside))
        return rows

    def _objects(
        self, chunks: list[_Chunk], owners: np.ndarray, inside: np.ndarray, column: RowColumn
    ) -> Column:
        """Decodes the items once to learn where their arrays lie, and again with those."""
        is_packed, pairs = chunks[0].shape.is_packed, zip(owners.tolist(), inside.tolist(), strict=True)
        encoded = [(owner, *chunks[owner].items[column.path][at : at + 1]) for owner, at in pairs]
        places: list[tuple[int, int, int]] = []

        def note(owner: int, offset: int, size: int) -> bytes | None:
            if offset + size > chunks[owner].most_bytes:
                raise ValueError("an array lies outside the data")
            if size:
                places.append((owner, offset - CHECKSUM_BYTES, size + CHECKSUM_BYTES))
            return None if size else b""

        items = [codec.decode_item(raw, functools.partial(note, owner), is_packed) for owner, raw in encoded]
        if places:
            arrays = iter(self._arrays(chunks, places))
            items = [
                codec.decode_item(raw, lambda _, size: bytearray(next(arrays) if size else 0), is_packed)
                for _, raw in encoded
            ]
        for item in items if is_packed else ():
            packed.check_singles(framed_in(item))
        return objects(items, len(items))

    def _arrays(self, chunks: list[_Chunk], places: list[tuple[int, int, int]]) -> list[memoryview]:
        owners, offsets, sizes = np.array(places).T
        starts = np.array([chunk.raw_at for chunk in chunks])[owners] + offsets
        pieces = self._pieces(chunks, owners, starts, sizes)
        seeds = [row_checksums.seed_of(chunk.key, ()) for chunk in chunks]
        wrong = [
            piece[:CHECKSUM_BYTES] != row_checksums.array_checksum(seeds[owner], at, piece[CHECKSUM_BYTES:])
            for (owner, at, _), piece in zip(places, pieces, strict=True)
        ]
        _refuse(chunks, owners, np.array(wrong))
        return [piece[CHECKSUM_BYTES:] for piece in pieces]

    def _frames(self, chunks: list[_Chunk], owners: np.ndarray, references: np.ndarray) -> list[memoryview]:
        offsets, sizes, digests = references.astype(np.int64).T
        if sizes.sum() > 2 * packed.MOST_BYTES * len(chunks):
            raise ValueError("the frames overlap")
        starts = np.array([chunk.frames_at for chunk in chunks])[owners] + offsets
        frames = self._pieces(chunks, owners, starts, sizes)
        _refuse(chunks, owners, digests != list(map(row_checksums.digest, frames)))
        return frames


def _refuse(chunks: list[_Chunk], owners: np.ndarray, wrong: np.ndarray) -> None:
    if np.count_nonzero(wrong):
        raise _Unreadable(chunks[owner].key for owner in owners[wrong].tolist())


def _parsed(key: str, first_bytes: bytes, size: int) -> _Chunk | None:
    try:
        head = chunk_bytes.head_in(first_bytes, key)
        is_short = len(head.description) <= 2 * _USUAL_HEAD_BYTES
        layout = (_usual_layout if is_short else row_checksums.layout_in)(head.description)
        layouts = {column.path: (column.kind, column.dtype, column.shape) for column in layout.columns}
        packed.check_columns(head.forms, layout.length, layouts)
    except ValueError:
        return None
    # Checksums and references add to the bytes of the values, but not this much.
    width, most_bytes = sum(column.width for column in layout.columns), 64 * size
    if not 0 < layout.length <= codec.MOST_RECORDS or max([*layout.offsets, width]) > most_bytes:
        return None
    shape = _shape(layout.columns, tuple(head.forms.items()), head.frames_at is not None)
    offsets = [layout.offsets[index] for index in shape.order.apart]
    seed_and_starts = np.array([head.seed, *(head.raw_at + at for at in [0, *offsets])], np.int64).tobytes()
    return _Chunk(key, shape, layout.items, seed_and_starts, head.raw_at, head.frames_at or 0, most_bytes)
