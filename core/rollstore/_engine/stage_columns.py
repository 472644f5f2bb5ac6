"""The columns in which small writes of one layout wait to be stored."""

from typing import Any

import numpy as np

from rollstore._batches import intake
from rollstore._format.settings import Settings
from rollstore._kernels import kernels
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, Column
from rollstore._records.fields import cast_fields
from rollstore._records.flags import END_FLAGS
from rollstore._records.sizes import measure
from rollstore._records.values import Limits, Path

MOST_RECORDS = 8192
LEAST_RECORDS = 256  # for larger records the extra copy costs more than it saves
_STAGE_BYTES = 1 << 20


class StageColumns:
    def __init__(self, like: ColumnSet, sizes: np.ndarray, record: dict[str, Any] | None) -> None:
        self.sizes = sizes
        self.size = size = min(_STAGE_BYTES // max(int(sizes[0]), 1), MOST_RECORDS)
        self.columns = {
            path: Column(column.kind, np.empty((size, *column.values.shape[1:]), column.values.dtype))
            for path, column in like.columns.items()
        }
        self.versions, self.priorities = np.full(size, -1), np.full(size, np.nan)
        self.episode_keys: list[Any] = [None] * size
        self.put_record = (
            _refuse if record is None else kernels.RecordWriter(record, self._nested(record, ())).put
        )

    @classmethod
    def like(cls, data: Any, settings: Settings, limits: Limits) -> "StageColumns | None":
        """Check one write in full. All with the same layout then pass too."""
        record = data if type(data) is dict else None
        if record is not None and not _is_plain(record):
            return None
        batch = intake.to_columns(data, limits)
        sizes, cast = measure(batch, limits), cast_fields(batch, settings.fields, limits).columns
        for path, column in batch.columns.items():
            values = column.values
            is_odd_flag = path[0] in END_FLAGS and (values[0:1].size != 1 or values.dtype.kind not in "biuf")
            if column.kind == OBJECT or is_odd_flag or cast[path].layout() != column.layout():
                return None
        return cls(batch, sizes, record) if sizes[0] * LEAST_RECORDS <= _STAGE_BYTES else None

    def _nested(self, value: Any, path: Path) -> Any:
        if type(value) is not dict:
            return self.columns[path].values
        return {name: self._nested(item, (*path, name)) for name, item in value.items()}

    def put_batch(self, batch: ColumnSet, index: int) -> bool:
        if batch.columns.keys() != self.columns.keys():
            return False
        rows = slice(index, index + batch.length)
        for path, column in batch.columns.items():
            own, values = self.columns[path], column.values
            target = own.values[rows]
            if column.kind != own.kind or values.shape != target.shape or values.dtype != target.dtype:
                return False
            target[...] = values
        return True

    def records(self, start: int, stop: int) -> ColumnSet:
        """The payloads are views."""
        count = stop - start
        batch = ColumnSet({p: Column(c.kind, c.values[start:stop]) for p, c in self.columns.items()}, count)
        if np.count_nonzero((versions := self.versions[start:stop]) >= 0):
            batch.meta.versions = versions.copy()
        if not np.isnan(self.priorities[start]):
            batch.meta.priorities = self.priorities[start:stop].copy()
        if (keys := self.episode_keys[start:stop]).count(None) < count:
            batch.meta.episode_keys = np.fromiter(keys, object, count)
        return batch

    def clear(self, count: int) -> None:
        self.versions[:count], self.priorities[:count], self.episode_keys[:count] = -1, np.nan, [None] * count


def _refuse(record: Any, index: int) -> bool:
    return False


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether the type alone, or for an array its dtype and shape, says how the value is stored."""
    if type(value) is dict:
        return depth < 4 and all(type(key) is str and _is_plain(v, depth + 1) for key, v in value.items())
    if type(value) is np.ndarray:
        return value.dtype.isnative and value.dtype.kind not in "OSUT"
    return type(value) in (float, int, bool) or (
        isinstance(value, np.generic) and value.dtype.kind in "biufc"
    )
