"""The values that a handle on storage keeps in memory for its samples."""

from collections.abc import Container

import numpy as np

from rollstore._payloads.framed_pools import FramedPools
from rollstore._payloads.pools import NOT_HELD, Pools
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT
from rollstore._records.frames import Framing
from rollstore._records.sizes import measure
from rollstore._tables.table import Rows, Table, listed

_SMALL_RECORD_BYTES = 1 << 10


class Room:
    """The bytes that the caches of one handle may still take."""

    def __init__(self, size: int) -> None:
        self.size = self.left = size


class Cache:
    """Of the records' own chunks, or of one layer. When there is no room, other records are read from
    storage each time. For random reads, no other policy hits more often."""

    def __init__(self, table: Table, room: Room, lends: bool, field: str | None) -> None:
        self.pools, self._room, self._field = Pools(table, lends, field), room, field
        self._usual_size: int | None = None
        self._framed: FramedPools | None = None  # its frames take room once, however many records have them
        self.attach(table)

    def attach(self, table: Table) -> None:
        self.pools.attach(table)
        self._unusual = table.local_column(("cached bytes", self._field), np.int64)  # beyond the usual size

    def lacks(self, rows: Rows) -> np.ndarray:
        return self.pools.slot[rows] == NOT_HELD  # type: ignore[no-any-return]

    def take_all(self, rows: np.ndarray, fields: Container[str] | None) -> ColumnSet | None:
        """None unless it holds all the rows."""
        if self._usual_size is None or (slots := self.pools.slot.array().take(rows)).min() == NOT_HELD:
            return None
        return self._framed.take(rows, fields) if self._framed else self.pools.take(rows, fields, slots)

    def take(self, rows: np.ndarray, fields: Container[str] | None) -> ColumnSet:
        return (self._framed or self.pools).take(rows, fields)

    def take_around(
        self, rows: np.ndarray, fields: Container[str] | None, lacking: np.ndarray, theirs: ColumnSet
    ) -> ColumnSet | None:
        """With `theirs` at the indices that it lacks, which is quicker than a join; or None."""
        if self._framed or self._usual_size is None or len(lacking) == len(rows):
            return None
        if (
            2 * len(lacking) > len(rows) and self._usual_size > _SMALL_RECORD_BYTES
        ):  # it would copy too much twice
            return None
        if any(column.kind == OBJECT for column in theirs.columns.values()):
            return None
        slots = self.pools.slot.array().take(rows)
        held = int(slots.argmax())
        rows = rows.copy()
        rows[lacking], slots[lacking] = rows[held], slots[held]
        batch = self.pools.take(rows, fields, slots)
        if batch.columns.keys() != theirs.columns.keys():
            return None
        for path, column in batch.columns.items():
            if column.layout() != theirs.columns[path].layout():
                return None
            column.values[lacking] = theirs.columns[path].values
        return batch

    def keep(self, rows: np.ndarray, batch: ColumnSet, framing: Framing | None) -> bool:
        """Take distinct rows that it lacks, and return whether they fitted."""
        sizes = np.broadcast_to(measure(batch), batch.length)
        if sizes.sum() >= self._room.left:
            return False
        if framing:
            self._framed, before = self._framed or FramedPools(self.pools), self._frame_bytes
            batch = self._framed.share(batch, framing)
            sizes = np.broadcast_to(measure(batch), batch.length)
            self._room.left -= self._frame_bytes - before
        self._room.left -= int(sizes.sum())
        self._usual_size = int(sizes[0]) if self._usual_size is None else self._usual_size
        if self._unusual.values is not None or (sizes != self._usual_size).any():
            self._unusual[rows] = sizes - self._usual_size
        self.pools.put(rows, batch, None, self._room.size)
        return True

    @property
    def _frame_bytes(self) -> int:
        return self._framed.frame_bytes if self._framed else 0

    def release(self, rows: Rows) -> None:
        if self._usual_size is not None and len(held := listed(rows)[~self.lacks(rows)]):
            self._room.left += self._frame_bytes
            (self._framed or self.pools).release(held)
            self._room.left -= self._frame_bytes
            self.pools.slot[held] = NOT_HELD
            self._room.left += len(held) * self._usual_size + self._unusual.total(held)
