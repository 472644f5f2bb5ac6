"""Payloads in memory, in columns that are allocated ahead, so that a read is one `take` for each field."""

from collections.abc import Container
from typing import Any

import numpy as np

from rollstore._batches.batch import Batch
from rollstore._records.columns import OBJECT, Column, Columns, objects
from rollstore._records.values import Path
from rollstore._tables.table import Rows, Table, TableColumn, as_run, listed

_MAX_LAYOUTS = 16
_SHAPES_BEFORE_RAGGED = 3
_SMALL_POOL_BYTES = 1 << 20
_WHOLE_RECORD: Path = ()
NOT_HELD = -1


class _Pool:
    """Slots for records of one layout."""

    def __init__(self, like: Columns) -> None:
        self.columns = {path: Column(column.kind, column.values[:0].copy()) for path, column in like.items()}
        self._objects = [path for path, column in like.items() if column.kind == OBJECT]
        self._slot_bytes = max(1, sum(column.values[:1].nbytes for column in like.values()))
        self._size = 0
        self._used = 0
        self._free: list[np.ndarray] = []
        self.count = 0

    def put(self, columns: Columns, count: int, most_slots: int | None, most_bytes: int | None) -> np.ndarray:
        slots = self._allocate(count, most_slots, most_bytes)
        run = as_run(slots)
        for path, column in columns.items():
            self.columns[path].values[run] = (column.copy() if column.kind == OBJECT else column).values
        return slots

    def take(self, slots: np.ndarray, only: Container[str] | None, lends: bool) -> Batch:
        if _WHOLE_RECORD in self.columns:
            return narrowed(Batch._join(self.columns[_WHOLE_RECORD].values[slots].tolist()), only)._copy()
        columns = {}
        for path, column in self.columns.items():
            if only is None or path[0] in only:
                columns[path] = Column(column.kind, column.values.take(slots, 0))
        batch = Batch._of(columns, len(slots))
        if not self._objects:
            return batch
        batch = batch._take(slice(None))  # without the fields that none of these records has
        return batch if lends else batch._with_objects_copied()

    def release(self, slots: np.ndarray) -> None:
        self.count -= len(slots)
        for path in self._objects:
            self.columns[path].values[slots] = None
        if self.count:
            self._free.append(slots)
        else:
            self._used, self._free = 0, []

    def _allocate(self, count: int, most_slots: int | None, most_bytes: int | None) -> np.ndarray:
        parts, missing = [], count
        while missing and self._free:
            slots = self._free.pop()
            if len(slots) > missing:
                self._free.append(slots[missing:])
            parts.append(slots[:missing])
            missing -= len(parts[-1])
        if missing:
            if self._used + missing > self._size:
                self._grow(self._used + missing, most_slots or (most_bytes or 0) // self._slot_bytes)
            parts.append(np.arange(self._used, self._used + missing, dtype=np.int32))
            self._used += missing
        self.count += count
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _grow(self, needed: int, bound: int) -> None:
        size = max(needed, 2 * self._size)
        # Untouched pages cost nothing, so go straight to a known bound and never hold two large copies.
        if bound >= needed and not self._objects and size * self._slot_bytes > _SMALL_POOL_BYTES:
            try:
                return self._resize(bound)
            except (MemoryError, ValueError):
                pass
        return self._resize(size)

    def _resize(self, size: int) -> None:
        for column in self.columns.values():
            larger = np.empty((size, *column.values.shape[1:]), column.values.dtype)
            larger[: self._used] = column.values[: self._used]
            column.values = larger
        self._size = size


def narrowed(batch: Batch, only: Container[str] | None) -> Batch:
    return batch if only is None else batch._with({p: c for p, c in batch._columns.items() if p[0] in only})


def in_order(parts: list[Batch], places: list[np.ndarray]) -> Batch:
    """Join parts, of which `places` says where each record belongs."""
    joined = parts[0] if len(parts) == 1 else Batch._join(parts)
    order = np.concatenate(places)
    return joined if isinstance(as_run(order), slice) else joined._take(np.argsort(order))


class Pools:
    """Copies on the way in and on the way out."""

    lends = False
    """Whether a read may share values with the pool, because it is only encoded and sent on."""

    def __init__(self, table: Table) -> None:
        self._pools: list[_Pool] = []
        self._number_of: dict[tuple[Any, ...] | None, int] = {}
        self._shapes: dict[Path, set[tuple[Any, ...]]] = {}
        self._ragged: set[Path] = set()
        self.attach(table)

    def attach(self, table: Table) -> None:
        self.slot: TableColumn = table.column(("slot",), np.int32, NOT_HELD)
        self._pool = table.column(("pool",), np.uint8)

    def put(self, rows: Rows, batch: Batch, most_slots: int | None, most_bytes: int | None) -> None:
        number, columns = self._choose(batch)
        self.slot.array()[rows] = self._pools[number].put(columns, batch._length, most_slots, most_bytes)
        self._pool[rows] = number

    def take(self, rows: np.ndarray, only: Container[str] | None) -> Batch:
        slots = self.slot.array().take(rows).astype(np.intp)
        if self._pool.values is None:
            return self._pools[0].take(slots, only, self.lends)
        numbers = self._pool[rows]
        places = [np.flatnonzero(numbers == number) for number in set(numbers.tolist())]
        parts = [self._pools[numbers[each[0]]].take(slots[each], only, self.lends) for each in places]
        return in_order(parts, places)

    def release(self, rows: Rows) -> None:
        """Free the slots of rows that all have one."""
        slots = self.slot[rows].copy()
        if self._pool.values is None:
            self._pools[0].release(slots)
            return
        numbers = self._pool[listed(rows)]
        for number in set(numbers.tolist()):
            self._pools[number].release(slots[numbers == number])

    def _choose(self, batch: Batch) -> tuple[int, Columns]:
        columns = batch._columns
        if self._ragged:
            columns = {
                path: objects(column.items(), len(batch)) if path in self._ragged else column
                for path, column in columns.items()
            }
        layout = tuple([(path, c.kind, c.values.dtype, c.values.shape[1:]) for path, c in columns.items()])
        number = self._number_of.get(layout)
        if number is not None:
            return number, columns
        if self._find_ragged(columns):
            return self._choose(batch)
        if len(self._pools) < _MAX_LAYOUTS:
            return self._add_pool(layout, columns), columns
        # Records in ever new layouts share one pool, each as a batch of its own.
        singles = (batch._take(slice(index, index + 1))._copy() for index in range(len(batch)))
        columns = {_WHOLE_RECORD: objects(singles, len(batch))}
        return self._number_of[None] if None in self._number_of else self._add_pool(None, columns), columns

    def _add_pool(self, layout: tuple[Any, ...] | None, like: Columns) -> int:
        self._number_of[layout] = len(self._pools)
        self._pools.append(_Pool(like))
        return len(self._pools) - 1

    def _find_ragged(self, columns: Columns) -> bool:
        """A field that keeps changing shape, as tokens do, would need a pool for each length."""
        before = len(self._ragged)
        for path, column in columns.items() if len(self._pools) < _MAX_LAYOUTS else ():
            shapes = self._shapes.setdefault(path, set())
            shapes.add(column.layout())
            if len(shapes) >= _SHAPES_BEFORE_RAGGED:
                self._ragged.add(path)
        return len(self._ragged) > before
