"""Which chunk holds each record, and which chunks nothing refers to any more."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from rollstore._format.entries import chunk_key
from rollstore._tables.table import Rows, Table, listed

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

    def __init__(self, records: Table, suffix: str) -> None:
        self.part = records.column(f"part{suffix}", np.int64, NO_PART)
        self.index = records.column(f"index{suffix}", np.int32)


class Chunks:
    """A record lies in the run that it was written with, unless it has been repacked into a part."""

    def __init__(self, records: Table) -> None:
        self._records = records
        self.runs = Runs()
        self.parts: dict[int, Part] = {}
        self.next_part = 0
        self.moved: Pointers | None = None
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
        self.moved = self.moved or Pointers(self._records, "")
        return self.moved

    def release(self, rows: Rows) -> None:
        """These records leave their chunks. A chunk that no record needs any more is freed."""
        if self.moved is not None:
            parts = self.moved.part[rows]
            self._release_parts(parts)
            rows = listed(rows)[parts == NO_PART]
        if self.runs.table.count:
            self.stored_bytes -= self.runs.release(self._records.ids[rows], self.freed)

    def _release_parts(self, parts: np.ndarray) -> None:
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
        for name in ("part", "index"):
            self._records.columns.pop(name, None)
        self.runs, self.parts, self.moved, self.stored_bytes, self.freed = Runs(), {}, None, 0, []
