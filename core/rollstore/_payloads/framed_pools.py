"""Pools for a buffer with `frames` or `compress`. Slots hold frame numbers in place of the large values."""

from collections.abc import Container
from typing import Any

import numpy as np

from rollstore._payloads.frame_pool import FrameArray, FrameList, FramePool
from rollstore._payloads.pools import Pools
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import ARRAY, OBJECT, Column, objects
from rollstore._records.frames import Form, Framed, Framing, replaced
from rollstore._records.values import Path
from rollstore._tables.table import Rows, listed

REFERENCE = np.dtype("V4")
"""No record can hold this dtype. A row of it is int32s: the index of a form, then the frame numbers."""
_MOST_FORMS = 16


class FramedPools:
    """Values that fill a column share frames through an array for each frame size. Others, such as lists of
    images, and all that are compressed, share them through one list.
    """

    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self._listed = FramePool(FrameList(None))
        self._arrays: dict[int, FramePool[FrameArray]] = {}  # by the bytes of a frame
        self._forms: list[tuple[Form, Any]] = []  # each with the pool of its frames
        self._fields: set[str] = set()  # the top-level fields that may refer to frames

    @property
    def frame_bytes(self) -> int:
        return self._listed.nbytes + sum(pool.nbytes for pool in self._arrays.values())

    def share(self, batch: ColumnSet, framing: Framing) -> ColumnSet:
        """Take in the frames. The result must then be put in `pools`."""
        self._listed.holder.method = framing.compress
        columns = {}
        for path, column in batch.columns.items():
            before = self._listed.added
            columns[path] = self._shared(path, column, framing)
            if self._listed.added != before or columns[path].values.dtype == REFERENCE:
                self._fields.add(path[0])
        return ColumnSet(columns, batch.length)

    def _shared(self, path: Path, column: Column, framing: Framing) -> Column:
        if column.kind != OBJECT:
            if (form := framing.form_of(path, column.values[0])) is None:
                return column
            if (index := self._index_of(form, framing)) is not None:
                numbers = np.full((len(column.values), 1 + form.frame_count), index, np.int32)
                numbers[:, 1:] = self._forms[index][1].add(form.cut(column.values)).reshape(len(numbers), -1)
                return Column(ARRAY, numbers.view(REFERENCE))
        items = column.items()
        return objects((framing.framed(path, item, self._listed.add) for item in items), len(items))

    def _index_of(self, form: Form, framing: Framing) -> int | None:
        size = form.frame_bytes
        pool = self._listed if framing.compress else self._arrays.get(size) or FramePool(FrameArray(size))
        index = self._register(form, pool)
        if index is not None and isinstance(pool.holder, FrameArray):
            self._arrays[size] = pool
        return index

    def _register(self, form: Form, pool: Any) -> int | None:
        """None once there are many forms, since each frame size has an array that is never freed."""
        if (form, pool) not in self._forms:
            if len(self._forms) == _MOST_FORMS:
                return None
            self._forms.append((form, pool))
        return self._forms.index((form, pool))

    def take(self, rows: np.ndarray, only: Container[str] | None) -> ColumnSet:
        batch = self.pools.take(rows, only)
        for path, column in batch.columns.items():
            if path[0] in self._fields:
                batch.columns[path] = self._assembled(column)
        return batch

    def _assembled(self, column: Column) -> Column:
        if column.values.dtype == REFERENCE:
            numbers = column.values.view(np.int32)
            if len(numbers) and (
                len(self._forms) == 1 or not np.count_nonzero(numbers[:, 0] != numbers[0, 0])
            ):
                form, pool = self._forms[numbers.item(0)]
                return Column(ARRAY, form.assemble(numbers[:, 1:], pool.holder))
        elif column.kind != OBJECT:
            return column
        return objects((replaced(item, self._value_of) for item in column.values), len(column.values))

    def _find(self, value: Any) -> tuple[Framed, FramePool[Any]] | None:
        if type(value) is Framed:
            return value, self._listed
        if type(value) is np.ndarray and value.dtype == REFERENCE:  # pools keep a ragged column as objects
            numbers = value.view(np.int32)
            form, pool = self._forms[numbers[0]]
            return Framed(form, numbers[1:]), pool
        return None

    def _value_of(self, value: Any) -> Any:
        found = self._find(value)
        return value if found is None else found[0].value(found[1].holder)

    def release(self, rows: Rows) -> None:
        if self._fields and len(some := listed(rows)):
            self._unshare(self.pools.take(some, self._fields))
        self.pools.release(rows)

    def _unshare(self, shared: ColumnSet) -> None:
        def release(value: Any) -> None:
            if found := self._find(value):
                found[1].release(found[0].numbers)

        for column in shared.columns.values():
            if column.kind == OBJECT or column.values.dtype == REFERENCE:
                replaced(list(column.values), release)
