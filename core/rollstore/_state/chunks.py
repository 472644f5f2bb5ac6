"""Where the payload of each record lies, and which chunks nothing refers to any more."""

from collections.abc import Sequence

import numpy as np

from rollstore._state.entries import chunk_key
from rollstore._state.table import Table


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
        self._index.array()[rows] = range(len(counts))
        self._left.array()[rows] = counts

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
        rows, left = self.rows_of(ids), self._left.array()
        np.subtract.at(left, rows, 1)
        if emptied := dict.fromkeys(rows[left[rows] == 0].tolist()):
            rows = np.array(list(emptied))
            self.freed += self.keys(rows)
            self.table.remove(rows)
