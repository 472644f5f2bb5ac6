"""Which chunk holds each record, and which chunks nothing refers to any more."""

from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from rollstore._format.entries import chunk_key
from rollstore._format.entries_2 import FieldChunks
from rollstore._tables.table import GONE, Rows, Table, listed

NO_PART = -1
CHUNK_BYTES = 256 << 10
"""Small enough that one record is cheap to load, large enough that a chunk's own cost is small."""


class Runs:
    """The chunks of writes. Each holds a run of ids and is known by the first, so records need no pointer."""

    def __init__(self) -> None:
        self.table = Table()
        self._names = [self.table.column(name, np.int64) for name in ("handle", "number", "index")]
        self._left = self.table.column("left", np.int64)
        self.stored_bytes = self.table.local_column("bytes", np.int64)

    def add(self, name: Sequence[object], first_ids: Sequence[int], counts: Sequence[int]) -> slice:
        """`name` is the handle, the sequence and the index, each for all the chunks or for each."""
        rows = self.table.append(np.array(first_ids))
        for column, values in zip(self._names, name, strict=True):
            column[rows] = values
        self._left.array()[rows] = counts if len(counts) > 1 else counts[0]
        return rows

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """The row in this table of the chunk that each record was written to."""
        first = self.table.first
        return self.table.ids[first : self.table.end].searchsorted(ids, side="right") + (first - 1)

    def keys(self, rows: np.ndarray) -> list[str]:
        """Under which the backend keeps these chunks."""
        return list(map(chunk_key, *(column[rows].tolist() for column in self._names)))

    def release(self, ids: np.ndarray, freed: list[str]) -> int:
        """These records no longer need their chunks. Notes those that none needs, and returns their bytes."""
        # Few chunks are involved as a rule, and for few a loop beats NumPy.
        left, size = self._left.array(), 0
        for row, count in Counter(self.rows_of(ids).tolist()).items():
            left[row] = remaining = left.item(row) - count
            if not remaining:
                freed.append(chunk_key(*[column.item(row) for column in self._names]))
                size += self.stored_bytes.item(row)
                self.table.remove(slice(row, row + 1))
        return size


class Part(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """A chunk that records point to."""

    key: str
    left: int  # how many records still do
    stored_bytes: int


class Pointers:
    """For each record, a part and the record's index in it."""

    def __init__(self, records: Table, suffix: str = "") -> None:
        self.names = [f"part{suffix}", f"index{suffix}"]
        self.part = records.column(self.names[0], np.int64, NO_PART)
        self.index = records.column(self.names[1], np.int32)


class Layer(Pointers):
    """Where one top-level field lies apart from its record, because it is heavy or was updated.

    Once a record points to a part here, it always does, and the value in its own chunk no longer counts.
    """

    def __init__(self, records: Table, field: str) -> None:
        super().__init__(records, f":{field}")
        self.names.append(f"size:{field}")
        self.size = records.column(self.names[-1], np.int64)


class Chunks:
    """A record lies in the run that it was written with, unless it has been repacked into a part.

    Some of its fields may lie in parts of their own, as `layers` says.
    """

    def __init__(self, records: Table) -> None:
        self._records = records
        self.runs = Runs()
        self.parts: dict[int, Part] = {}
        self.next_part = 0
        self.moved: Pointers | None = None
        self.layers: dict[str, Layer] = {}
        self.stored_bytes = 0  # with the bytes of records that have left; no rule depends on it
        self.freed: list[str] = []  # the replica empties this; it is not part of the state

    def add_runs(
        self, name: Sequence[object], first_ids: Sequence[int], counts: Sequence[int], sizes: Sequence[int]
    ) -> None:
        """Note the chunks of new records. `sizes` has the payload bytes of each chunk."""
        rows = self.runs.add(name, first_ids, counts)
        self.runs.stored_bytes.array()[rows] = sizes if len(sizes) > 1 else sizes[0]
        self.stored_bytes += sum(sizes)

    def add_part(
        self, key: str, pointers: Pointers, rows: np.ndarray, indices: np.ndarray, size: int
    ) -> None:
        """Point these rows at a new chunk. If there are none, the chunk is freed at once."""
        if not len(rows):
            self.freed.append(key)
            return
        self.parts[self.next_part] = Part(key, len(rows), size)
        pointers.part.array()[rows], pointers.index.array()[rows] = self.next_part, indices
        self.next_part += 1
        self.stored_bytes += size

    def moved_pointers(self) -> Pointers:
        """Made at the first repack, since a checkpoint of format 1 has no such columns."""
        self.moved = self.moved or Pointers(self._records)
        return self.moved

    def layer(self, field: str) -> Layer:
        """Made when it is first needed."""
        if field not in self.layers:
            self.layers[field] = Layer(self._records, field)
        return self.layers[field]

    def add_field(self, field: FieldChunks, keys: Iterator[str], rows: np.ndarray) -> None:
        """The field of these rows now lies in chunks under the next keys. Rows that are GONE are left out."""
        layer, start, sizes = self.layer(field.name), 0, np.broadcast_to(field.sizes, len(rows))
        self.release_parts(layer.part[rows[rows != GONE]])
        for length in field.chunks:
            piece, own_sizes = rows[start : start + length], sizes[start : start + length]
            indices = np.flatnonzero(piece != GONE)
            self.add_part(next(keys), layer, piece[indices], indices, int(own_sizes.sum()))
            layer.size.array()[piece[indices]] = own_sizes[indices]
            start += length

    def own_sizes(self, sizes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """From the sizes of these records, the bytes of them that lie in no layer."""
        return sum((-layer.size[rows] for layer in self.layers.values()), sizes)

    def release(self, rows: Rows) -> None:
        """These records leave all their chunks. A chunk that no record needs any more is freed."""
        for layer in self.layers.values():
            self.release_parts(layer.part[rows])
        self.release_own(rows)

    def release_own(self, rows: Rows) -> None:
        """Like `release`, but for the layers."""
        if self.moved is not None:
            parts = self.moved.part[rows]
            self.release_parts(parts)
            rows = listed(rows)[parts == NO_PART]
        if self.runs.table.count:
            self.stored_bytes -= self.runs.release(self._records.ids[rows], self.freed)

    def release_parts(self, parts: np.ndarray) -> None:
        """For each of these, one record fewer points to the part."""
        for part_id, count in Counter(parts[parts != NO_PART].tolist()).items():
            part = self.parts[part_id]
            part.left -= count
            if not part.left:
                self.freed.append(self.parts.pop(part_id).key)
                self.stored_bytes -= part.stored_bytes

    def bytes_by_key(self) -> dict[str, int]:
        """All chunks that records need, each with the bytes that it holds."""
        rows = self.runs.table.living()
        runs = zip(self.runs.keys(rows), self.runs.stored_bytes[rows].tolist(), strict=True)
        return dict(runs) | {part.key: part.stored_bytes for part in self.parts.values()}

    def correct_size(self, first_id: int, size: int) -> None:
        """Say how many bytes a run really holds."""
        row = self.runs.table.find(np.array([first_id]))
        self.stored_bytes += size - self.runs.stored_bytes.total(row)
        self.runs.stored_bytes[row] = size

    def forget_all(self) -> None:
        """For a state that moves to another storage."""
        for pointers in filter(None, [self.moved, *self.layers.values()]):
            for name in pointers.names:
                del self._records.columns[name]
        self.layers = {}
        self.runs, self.parts, self.moved, self.stored_bytes, self.freed = Runs(), {}, None, 0, []
