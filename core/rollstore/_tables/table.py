"""Rows of metadata in id order, held in NumPy arrays."""

from collections.abc import Hashable
from typing import Any

import numpy as np

Rows = np.ndarray | slice
GONE = -1
"""The row of an id that is not stored. The last row is never used, so it reads as dead, with defaults."""

NO_ROWS = np.empty(0, np.int64)
_MIN_ROWS = 1024


def listed(rows: Rows) -> np.ndarray:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def count_of(rows: Rows) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)


def as_run(rows: np.ndarray) -> Rows:
    """A slice if the numbers count up by one, since slices are much faster to index with."""
    if len(rows):
        start = int(rows[0])
        stop = start + len(rows)
        if rows[-1] == stop - 1 and rows.tobytes() == np.arange(start, stop, dtype=rows.dtype).tobytes():
            return slice(start, stop)
    return rows


class TableColumn:
    """Takes no memory and no time until a row differs from the default."""

    __slots__ = ("_table", "default", "dtype", "values")

    def __init__(self, table: "Table", dtype: Any, default: Any) -> None:
        self._table = table
        self.dtype = np.dtype(dtype)
        self.default = default
        self.values: np.ndarray | None = None

    def array(self) -> np.ndarray:
        if self.values is None:
            self.values = self.blank(len(self._table.alive))
        return self.values

    def blank(self, size: int) -> np.ndarray:
        # Zeros cost no memory until they are written.
        return np.full(size, self.default, self.dtype) if self.default else np.zeros(size, self.dtype)

    def __getitem__(self, rows: Rows) -> np.ndarray:
        return self.blank(count_of(rows)) if self.values is None else self.values[rows]

    def __setitem__(self, rows: Rows | int, values: Any) -> None:
        if self.values is None:
            one = values[0] if isinstance(values, np.ndarray) and len(values) == 1 else values
            if not isinstance(one, np.ndarray) and one == self.default:
                return
        self.array()[rows] = values

    def peek(self, rows: np.ndarray) -> Any:
        """The values, or just the default where all rows have it."""
        return self.default if self.values is None else self.values.take(rows)

    def item(self, row: int) -> Any:
        return self.default if self.values is None else self.values.item(row)

    def count(self, rows: Rows, value: int) -> int:
        if self.values is None:
            return count_of(rows) if value == self.default else 0
        return int(np.count_nonzero(self.values[rows] == value))

    def total(self, rows: Rows) -> int:
        return int(self.default * count_of(rows) if self.values is None else self.values[rows].sum())


class Table:
    """Rows are added at the end, and a removed row is only marked dead. When the arrays are used up, the
    living rows are moved together.

    Only `append` moves rows. It then raises `generation`, so keep ids, not rows, across it.
    """

    def __init__(self) -> None:
        self.ids = np.zeros(1, np.int64)
        self.alive = np.zeros(1, bool)
        self.first = 0  # no row before it is alive
        self.end = 0
        self.count = 0
        self.generation = 0
        self.columns: dict[str, TableColumn] = {}
        self.local_columns: dict[Hashable, TableColumn] = {}  # known to this process alone, and never saved
        # From this row on, ids have no gaps and id = row + shift. Only earlier rows need a search.
        self._regular_from = 0
        self._shift = 0

    def column(self, name: str, dtype: Any, default: Any = 0) -> TableColumn:
        if name not in self.columns:
            self.columns[name] = TableColumn(self, dtype, default)
        return self.columns[name]

    def local_column(self, name: Hashable, dtype: Any, default: Any = 0) -> TableColumn:
        if name not in self.local_columns:
            self.local_columns[name] = TableColumn(self, dtype, default)
        return self.local_columns[name]

    def take_local_columns(self, old: "Table") -> np.ndarray:
        """Copy them from an older table of the same ids. Returns the old rows that this one lacks."""
        old_rows = old.living()
        rows = self.find(old.ids[old_rows])
        stays = rows != GONE
        for name, column in old.local_columns.items():
            if column.values is not None:
                own = self.local_column(name, column.dtype, column.default)
                own.array()[rows[stays]] = column[old_rows[stays]]
        return old_rows[~stays]  # type: ignore[no-any-return]

    @property
    def gapless(self) -> bool:
        return self.count == self.end - self.first

    def append(self, ids: np.ndarray) -> slice:
        """Add rows for ascending ids that are larger than all before."""
        count = len(ids)
        if self.end + count >= len(self.alive):
            self._compact(count)
        rows = slice(self.end, self.end + count)
        self.ids[rows] = ids
        self.alive[rows] = True
        self.end += count
        self.count += count
        if count and int(ids[-1]) - (self.end - 1) != self._shift:
            self._find_regular_tail(rows.start)
        return rows

    def remove(self, rows: Rows) -> None:
        self.alive[rows] = False
        self.count -= count_of(rows)
        if not self.count:
            self.first = self.end
        elif isinstance(rows, slice) and rows.start == self.first:
            self.first = rows.stop
        if self.count and not self.alive[self.first]:
            self.first += int(self.alive[self.first : self.end].argmax())  # stops at the first true

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The row of each id, or GONE."""
        rows = ids - self._shift
        if self._regular_from > self.first:
            early = np.flatnonzero(rows < self._regular_from)
            guess = np.searchsorted(self.ids[: self._regular_from], ids[early])
            rows[early] = np.where(self.ids[guess] == ids[early], guess, GONE)
        rows[~self.alive.take(rows, mode="clip") | (rows < 0)] = GONE
        return rows  # type: ignore[no-any-return]

    def find_run(self, ids: np.ndarray) -> Rows:
        """Like `find_living`, but a slice in the usual case that the rows are all there and in a row."""
        run = as_run(ids)
        if isinstance(run, slice) and run.start - self._shift >= max(self._regular_from, self.first):
            rows = slice(run.start - self._shift, run.stop - self._shift)
            if rows.stop <= self.end and (self.gapless or self.alive[rows].all()):
                return rows
        return self.find_living(ids)

    def find_living(self, ids: np.ndarray) -> np.ndarray:
        rows = self.find(ids)
        return rows[rows != GONE]  # type: ignore[no-any-return]

    def ids_of(self, rows: np.ndarray) -> np.ndarray:
        return self.ids.take(rows) if self._regular_from > self.first else rows + self._shift

    def living(self) -> np.ndarray:
        return np.flatnonzero(self.alive[: self.end])

    def _find_regular_tail(self, start: int) -> None:
        self._shift, self._regular_from = int(self.ids[self.end - 1]) - (self.end - 1), start
        if self.end - start > 1:
            shifts = self.ids[start : self.end] - np.arange(start, self.end)
            self._regular_from += int(shifts.searchsorted(self._shift))

    def _compact(self, extra: int) -> None:
        kept: Rows = slice(self.first, self.end) if self.gapless else self.living()
        size = max(_MIN_ROWS, (self.count + extra) * 3 // 2 + 1)
        in_place = len(self.alive) // 2 <= size <= len(self.alive)

        def moved(values: np.ndarray, default: Any) -> np.ndarray:
            target = values if in_place else TableColumn(self, values.dtype, default).blank(size)
            target[: self.count] = values[kept]
            if in_place:
                target[self.count : self.end] = default
            return target

        for column in (*self.columns.values(), *self.local_columns.values()):
            if column.values is not None:
                column.values = moved(column.values, column.default)
        self.ids, self.alive = moved(self.ids, 0), moved(self.alive, False)
        self.first, self.end, self._regular_from = 0, self.count, 0
        self.generation += 1
        if self.count:
            self._find_regular_tail(0)
