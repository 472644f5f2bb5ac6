"""Payloads in memory, in columns that are allocated ahead, so that a read is one `take` for each field."""

from collections.abc import Container, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from rollstore._base.allocation import in_one_block
from rollstore._kernels import kernels
from rollstore._records import targets
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, Column, Columns, objects
from rollstore._records.values import Path
from rollstore._tables.table import Rows, Table, TableColumn, as_run, listed

_MAX_LAYOUTS = 16
_SHAPES_BEFORE_RAGGED = 3
_SMALL_POOL_BYTES = 1 << 20
WHOLE_RECORD: Path = ()
NOT_HELD = -1


class PlainPool(NamedTuple):
    """The arrays in which all records lie."""

    columns: Columns
    slots: np.ndarray  # for each row
    spare_slots: slice


class Pool:
    """Slots for records of one layout."""

    def __init__(self, like: Columns) -> None:
        self.columns = {path: Column(column.kind, column.values[:0].copy()) for path, column in like.items()}
        self.layouts = {path: column.layout() for path, column in like.items()}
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

    def take(self, slots: np.ndarray, only: Container[str] | None, lends: bool) -> ColumnSet:
        if WHOLE_RECORD in self.columns:
            return ColumnSet.join(self.columns[WHOLE_RECORD].values[slots].tolist()).only(only).copy()
        wanted = self.columns if only is None else {p: c for p, c in self.columns.items() if p[0] in only}
        gather = kernels.gather if targets.current_target() is None else targets.gather
        arrays = gather([column.values for column in wanted.values()], slots)
        columns = {p: Column(c.kind, array) for (p, c), array in zip(wanted.items(), arrays, strict=True)}
        batch = ColumnSet(columns, len(slots))
        if not self._objects:
            return batch
        batch = batch.take(slice(None))  # without the fields that none of these records has
        if not lends:
            batch.columns = {path: c.copy() if c.kind == OBJECT else c for path, c in batch.columns.items()}
        return batch

    def plain(self, slots: np.ndarray) -> PlainPool | None:
        return None if self._objects else PlainPool(self.columns, slots, slice(self._used, self._size))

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
                return self._move_to(in_one_block(self._layouts(bound)), bound)
            except (MemoryError, ValueError):
                pass
        return self._move_to((np.empty(*layout) for layout in self._layouts(size)), size)

    def _layouts(self, size: int) -> list[tuple[tuple[int, ...], Any]]:
        return [((size, *column.values.shape[1:]), column.values.dtype) for column in self.columns.values()]

    def _move_to(self, arrays: Iterable[np.ndarray], size: int) -> None:
        for column, larger in zip(self.columns.values(), arrays, strict=True):
            larger[: self._used] = column.values[: self._used]
            column.values = larger
        self._size = size


class Pools:
    """Copies on the way in and on the way out."""

    def __init__(self, table: Table, lends: bool, name: Hashable = None) -> None:
        """With `lends`, a read may share values with the pool, because it is only encoded and sent on."""
        self._lends, self._name = lends, name
        self._pools: list[Pool] = []
        self._number_of: dict[tuple[Any, ...] | None, int] = {}
        self._shapes: dict[Path, set[tuple[Any, ...]]] = {}
        self._ragged: set[Path] = set()
        self.attach(table)

    def attach(self, table: Table) -> None:
        self.slot: TableColumn = table.local_column(("slot", self._name), np.int32, NOT_HELD)
        self._pool = table.local_column(("pool", self._name), np.uint8)

    def put(self, rows: Rows, batch: ColumnSet, most_slots: int | None, most_bytes: int | None) -> None:
        number, columns = self._choose(batch)
        self.slot.array()[rows] = self._pools[number].put(columns, batch.length, most_slots, most_bytes)
        self._pool[rows] = number

    def take(
        self, rows: np.ndarray, only: Container[str] | None, slots: np.ndarray | None = None
    ) -> ColumnSet:
        """`slots` are those of the rows, if the caller has looked them up."""
        slots = (self.slot.array().take(rows) if slots is None else slots).astype(np.intp)
        if self._pool.values is None:
            return self._pools[0].take(slots, only, self._lends)
        numbers = self._pool[rows]
        indices = [np.flatnonzero(numbers == number) for number in set(numbers.tolist())]
        parts = [self._pools[numbers[each[0]]].take(slots[each], only, self._lends) for each in indices]
        return ColumnSet.in_order(parts, indices)

    def plain_pool(self) -> PlainPool | None:
        """None unless all records have had one layout, of arrays and numbers, and no server holds them."""
        return self._pools[0].plain(self.slot.array()) if len(self._pools) == 1 and not self._lends else None

    def _by_pool(self, rows: np.ndarray) -> list[tuple[Pool, np.ndarray | slice]]:
        """Each pool that holds some of the rows, with their indices."""
        if self._pool.values is None:
            return [(pool, slice(None)) for pool in self._pools[:1]]
        numbers = self._pool[rows]
        return [(self._pools[number], np.flatnonzero(numbers == number)) for number in set(numbers.tolist())]

    def has_room_for(self, rows: np.ndarray, batch: ColumnSet) -> bool:
        """Whether these records have the batch's fields already, as arrays of the same types and shapes."""
        names = batch.top_level_names()
        wanted = {path: column.layout() for path, column in batch.columns.items()}
        return all(column.kind != OBJECT for column in batch.columns.values()) and all(
            wanted == {path: layout for path, layout in pool.layouts.items() if not path or path[0] in names}
            for pool, _ in self._by_pool(rows)
        )

    def overwrite(self, rows: np.ndarray, batch: ColumnSet) -> None:
        """Only where `has_room_for` holds."""
        slots = self.slot[rows].astype(np.intp)
        for pool, indices in self._by_pool(rows):
            for path, column in batch.columns.items():
                pool.columns[path].values[slots[indices]] = column.values[indices]

    def release(self, rows: Rows) -> None:
        """Free the slots of rows that all have one."""
        slots = self.slot[rows].copy()
        if self._pool.values is None:
            self._pools[0].release(slots)
            return
        numbers = self._pool[listed(rows)]
        for number in set(numbers.tolist()):
            self._pools[number].release(slots[numbers == number])

    def _choose(self, batch: ColumnSet) -> tuple[int, Columns]:
        columns = batch.columns
        if self._ragged:
            columns = {
                path: objects(column.items(), len(batch)) if path in self._ragged else column
                for path, column in columns.items()
            }
        layout = tuple([(path, c.layout()) for path, c in columns.items()])
        number = self._number_of.get(layout)
        if number is not None:
            return number, columns
        if self._find_ragged(columns):
            return self._choose(batch)
        if len(self._pools) < _MAX_LAYOUTS:
            return self._add_pool(layout, columns), columns
        # Records in ever new layouts share one pool, each as a batch of its own.
        singles = (batch.take(slice(index, index + 1)).copy() for index in range(len(batch)))
        columns = {WHOLE_RECORD: objects(singles, len(batch))}
        return self._number_of[None] if None in self._number_of else self._add_pool(None, columns), columns

    def _add_pool(self, layout: tuple[Any, ...] | None, like: Columns) -> int:
        self._pools.append(self._new_pool(like))
        self._number_of[layout] = len(self._pools) - 1
        return len(self._pools) - 1

    def _new_pool(self, like: Columns) -> Pool:
        return Pool(like)

    def _find_ragged(self, columns: Columns) -> bool:
        """A field that keeps changing shape, as tokens do, would need a pool for each length."""
        before = len(self._ragged)
        for path, column in columns.items() if len(self._pools) < _MAX_LAYOUTS else ():
            shapes = self._shapes.setdefault(path, set())
            shapes.add(column.layout())
            if len(shapes) >= _SHAPES_BEFORE_RAGGED:
                self._ragged.add(path)
        return len(self._ragged) > before
