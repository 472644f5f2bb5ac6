"""Pools whose numeric columns lie on a device. The host still hands out the slots."""

import math
import sys
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from rollstore._base.logs import logger
from rollstore._payloads.pools import WHOLE_RECORD, Pool, Pools
from rollstore._records import tensors
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, Columns, DeviceColumn, moved_to, on_host
from rollstore._records.tensors import Device, Tensor
from rollstore._tables.table import Rows, Table, as_run


class Overwrite(NamedTuple):
    """New values for some slots of a pool, with all the device memory that it takes to store them."""

    pool: Pool
    slots: np.ndarray
    columns: Columns
    places: slice | Tensor


def _places(slots: np.ndarray, device: Device) -> slice | Tensor:
    run = as_run(slots)
    return run if isinstance(run, slice) else tensors.upload(slots.astype(np.int64), device)


class DevicePool(Pool):
    """`columns` has those that a device cannot hold, such as text. Only `reserve` makes it grow."""

    def __init__(self, like: Columns, device: Device) -> None:
        torch, self._device = sys.modules["torch"], device
        self._tensors = {
            path: torch.empty((0, *shape), dtype=tensors.torch_dtype(dtype), device=device)
            for path, column in like.items()
            for _, dtype, shape in [column.layout()]
            if tensors.torch_dtype(dtype) is not None
        }
        super().__init__({path: column for path, column in like.items() if path not in self._tensors})
        self.layouts = {path: column.layout() for path, column in like.items()}

    @property
    def size(self) -> int:
        return self._size

    def reserve(self, needed: int, bound: int | None, at_once: bool) -> None:
        """Have this many slots, or else change nothing. `at_once` asks for the bound, if that fits."""
        if needed <= self._size:
            return
        most = max(bound or math.inf, needed)
        sizes = [most if at_once and bound else 0, 2 * self._size, self._size + self._size // 8, needed]
        for size in sorted({int(min(max(size, needed), most)) for size in sizes}, reverse=True):
            try:
                self._resize(size)
                return
            except RuntimeError as error:
                if size == needed or not tensors.is_out_of_memory(error):
                    raise
            if at_once and size == bound:
                record_bytes = sum(math.prod(t.shape[1:]) * t.itemsize for t in self._tensors.values())
                logger.warning(
                    "%s has no room for the %s records that the buffer may come to hold (%.3g GB). "
                    "Writes will fail once it runs out of memory.",
                    *(self._device, f"{bound:,}", bound * record_bytes / 1e9),
                )

    def _resize(self, size: int) -> None:
        # A tensor made in inference mode could not be written to outside it.
        with sys.modules["torch"].inference_mode(False):
            larger = {path: old.new_empty((size, *old.shape[1:])) for path, old in self._tensors.items()}
        self._move_to((np.empty(*layout) for layout in self._layouts(size)), size)
        for path, old in self._tensors.items():
            larger[path][: self._used] = old[: self._used]
            tensors.keep_for_current_stream(old)
        self._tensors = larger

    def put(self, columns: Columns, count: int, most_slots: int | None, most_bytes: int | None) -> np.ndarray:
        assert self.count + count <= self._size
        slots = super().put({path: columns[path] for path in self.columns}, count, most_slots, most_bytes)
        try:
            self.store(_places(slots, self._device), columns)
        except RuntimeError:
            self.release(slots)
            raise
        return slots

    def _allocate(self, count: int, most_slots: int | None, most_bytes: int | None) -> np.ndarray:
        """Unused slots go first, so that the records of a buffer that evicts its oldest lie in a ring."""
        fresh = np.arange(self._used, min(self._used + count, self._size), dtype=np.int32)
        self._used, self.count = self._used + len(fresh), self.count + len(fresh)
        if len(fresh) == count:
            return fresh
        freed = super()._allocate(count - len(fresh), None, None)
        return np.concatenate([fresh, freed]) if len(fresh) else freed

    def store(self, places: slice | Tensor, columns: Columns) -> None:
        for path, column in columns.items():
            if (own := self._tensors.get(path)) is None:
                continue
            if isinstance(places, slice):
                own[places].copy_(column.tensor)
            else:
                tensors.bits(own).index_copy_(0, places, tensors.bits(column.tensor))

    def take(self, slots: np.ndarray, only: Container[str] | None, lends: bool) -> ColumnSet:
        found = super().take(slots, only, lends).columns if self.columns else {}
        found |= self.take_tensors(slots, only, wraps=False)
        if self.columns and self._tensors:
            found = {path: found[path] for path in self.layouts if path in found}
        return ColumnSet(found, len(slots))

    def take_tensors(self, slots: np.ndarray, only: Container[str] | None, wraps: bool) -> Columns:
        if not (paths := [path for path in self._tensors if only is None or path[0] in only]):
            return {}
        indices = tensors.upload(slots, self._device)
        indices = indices.remainder(self._size) if wraps else indices
        return {
            p: DeviceColumn.of(tensors.take(self._tensors[p], indices), self.layouts[p][0]) for p in paths
        }


class DevicePools(Pools):
    """`prepare` and `plan_overwrite` take all the device memory that a change needs, and may fail."""

    def __init__(self, table: Table, device: Device) -> None:
        super().__init__(table, lends=False)
        self._device = device
        self._last_prepared: tuple[ColumnSet, int] | None = None  # with the number of its pool
        # While each record's slot is (its id - `_origin`) % the size of the one pool, a read looks none up.
        self._ring: DevicePool | None = None
        self._origin = self._ring_size = 0

    def attach(self, table: Table) -> None:
        super().attach(table)
        self._table = table

    def take(
        self, rows: np.ndarray, only: Container[str] | None, slots: np.ndarray | None = None
    ) -> ColumnSet:
        if self._ring is None or self._ring.size != self._ring_size:
            return super().take(rows, only, slots)
        places = self._table.ids_of(rows)
        places -= self._origin
        return ColumnSet(self._ring.take_tensors(places, only, wraps=True), len(rows))

    def _check_ring(self, rows: Rows, slots: np.ndarray) -> None:
        pool, ring, self._ring = self._pools[0], self._ring, None
        if len(self._pools) > 1 or pool.columns or not isinstance(rows, slice):
            return
        assert isinstance(pool, DevicePool)
        first_id = self._table.ids.item(rows.start)
        if pool.count == len(slots):  # these are the only records
            ring, self._origin, self._ring_size = pool, first_id - slots.item(0), pool.size
        if ring is not None and self._table.ids.item(rows.stop - 1) == first_id + len(slots) - 1:
            start = (first_id - self._origin) % self._ring_size
            expected = np.arange(start, start + len(slots), dtype=np.int32)
            expected[self._ring_size - start :] -= self._ring_size
            self._ring = ring if slots.tobytes() == expected.tobytes() else None

    def prepare(self, batch: ColumnSet, more: int, bound: int | None, is_firm: bool) -> ColumnSet:
        """The batch as `put` takes it, with room for `more` records. A firm bound is never passed."""
        number, columns = self._choose(batch)
        pool = self._pools[number]
        assert isinstance(pool, DevicePool)
        columns = on_host(batch.columns) if WHOLE_RECORD in columns else moved_to(columns, self._device)
        needed = min(pool.count + more, bound) if bound and is_firm else pool.count + more
        at_once = len(self._pools) == 1 and all(column.kind != OBJECT for column in columns.values())
        pool.reserve(needed, bound if needed <= (bound or 0) else None, at_once)
        prepared = ColumnSet(columns, batch.length)
        self._last_prepared = None if pool.columns else (prepared, number)
        return prepared

    def put(self, rows: Rows, batch: ColumnSet, most_slots: int | None, most_bytes: int | None) -> None:
        """It cannot fail, since it runs in the middle of a change."""
        last, self._last_prepared = self._last_prepared, None
        try:
            if last is not None and last[0] is batch:
                number, columns = last[1], batch.columns
            else:
                number, columns = self._choose(batch)
                columns = moved_to(columns, self._device)
            pool = self._pools[number]
            assert isinstance(pool, DevicePool)
            pool.reserve(pool.count + batch.length, None, False)  # for a write that waited, or a new mark
            slots = pool.put(columns, batch.length, None, None)
        except RuntimeError as error:
            if not tensors.is_out_of_memory(error):
                raise
            logger.warning("%s is out of memory, so %d records stay in host memory", self._device, len(batch))
            columns = self._choose(batch)[1]
            key = ("host", *((path, *column.layout()) for path, column in columns.items()))
            if (number := self._number_of.setdefault(key, len(self._pools))) == len(self._pools):
                self._pools.append(Pool(columns))
            slots = self._pools[number].put(columns, batch.length, None, None)
        self.slot.array()[rows], self._pool[rows] = slots, number
        self._check_ring(rows, slots)

    def host_parts(self, rows: np.ndarray, only: Container[str]) -> list[ColumnSet]:
        """What the host holds of these records, in no order."""
        slots = self.slot[rows].astype(np.intp)
        return [Pool.take(pool, slots[indices], only, True) for pool, indices in self._by_pool(rows)]

    def plan_overwrite(self, rows: np.ndarray, batch: ColumnSet) -> list[Overwrite]:
        """Only where `has_room_for` holds."""
        slots, plan = self.slot[rows].astype(np.intp), []
        for pool, indices in self._by_pool(rows):
            columns = batch.take(indices).columns
            if isinstance(pool, DevicePool):
                columns = moved_to(columns, self._device)
            plan.append(Overwrite(pool, slots[indices], columns, _places(slots[indices], self._device)))
        return plan

    def carry_out(self, plan: list[Overwrite]) -> None:
        for pool, slots, columns, places in plan:
            for path in columns.keys() & pool.columns.keys():
                pool.columns[path].values[slots] = columns[path].values
            if isinstance(pool, DevicePool):
                pool.store(places, columns)

    def _new_pool(self, like: Columns) -> Pool:
        return DevicePool(like, self._device)
