"""Where the payload of each record lies, and which chunks nothing refers to any more."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rollstore._format.entries import chunk_key
from rollstore._tables.table import Table


class Chunks:
    """A chunk holds a run of ids and is known by the first, so records need no pointer to it."""

    def __init__(self) -> None:
        self.table = Table()
        self._handle = self.table.column("handle", np.int64)
        self._number = self.table.column("number", np.int64)
        self._index = self.table.column("index", np.int64)
        self._left = self.table.column("left", np.int64)
        self.freed: list[str] = []  # the replica empties this; it is not part of the state

    def add(self, handle: int, number: int, first_ids: Sequence[int], counts: Sequence[int]) -> None:
        rows = self.table.append(np.array(first_ids))
        self._handle[rows], self._number[rows] = handle, number
        self._index[rows] = np.arange(len(counts)) if len(counts) > 1 else 0
        self._left.array()[rows] = counts if len(counts) > 1 else counts[0]

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        first = self.table.first
        return self.table.ids[first : self.table.end].searchsorted(ids, side="right") + (first - 1)

    def keys(self, rows: np.ndarray) -> list[str]:
        parts = (column[rows].tolist() for column in (self._handle, self._number, self._index))
        return list(map(chunk_key, *parts))

    def holds(self, handle: int, number: int) -> bool:
        rows = self.table.living()
        return bool(np.any((self._handle[rows] == handle) & (self._number[rows] == number)))

    def release(self, ids: np.ndarray) -> None:
        # Few chunks are involved as a rule, and for few a loop beats NumPy.
        left, parts = self._left.array(), (self._handle, self._number, self._index)
        for row, count in Counter(self.rows_of(ids).tolist()).items():
            left[row] = remaining = left.item(row) - count
            if not remaining:
                self.freed.append(chunk_key(*[column.item(row) for column in parts]))
                self.table.remove(slice(row, row + 1))
