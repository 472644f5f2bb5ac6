"""Gathers small writes to a private buffer, so that many of them share the cost of one entry.

Nothing else can reach the buffer, so their ids are certain. They are stored before any other call.
"""

from typing import Any

import numpy as np
from msgspec.structs import astuple

from rollstore._batches import intake
from rollstore._batches.batch import Batch, columns_of
from rollstore._batches.intake import WriteOptions
from rollstore._engine.session import Session
from rollstore._engine.writing import write_entry
from rollstore._format.rules import room
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, Column
from rollstore._records.fields import cast_fields
from rollstore._records.flags import END_FLAGS
from rollstore._records.sizes import measure
from rollstore._records.values import Limits

_STAGE_BYTES = 1 << 20
_MOST_RECORDS = 8192
_LEAST_RECORDS = 256  # for larger records the extra copy costs more than it saves


class _Stage:
    """Columns for records of one layout."""

    def __init__(self, like: ColumnSet, sizes: np.ndarray, record: dict[str, Any] | None) -> None:
        self.sizes = sizes
        self.size = min(_STAGE_BYTES // max(int(sizes[0]), 1), _MOST_RECORDS)
        self.columns = {
            path: Column(column.kind, np.empty((self.size, *column.values.shape[1:]), column.values.dtype))
            for path, column in like.columns.items()
        }
        self._fields = None
        if record is not None:
            self._fields = [
                (name, type(value), _layout(value), self.columns[name,].values)
                for name, value in record.items()
            ]

    def add_record(self, record: dict[str, Any], index: int) -> bool:
        if self._fields is None or len(record) != len(self._fields):
            return False
        try:
            for name, kind, layout, values in self._fields:
                value = record[name]
                if type(value) is not kind:
                    return False
                if layout and (value.shape, value.dtype) != layout:
                    return False
                values[index] = value
        except (KeyError, OverflowError):
            return False
        return True

    def add_batch(self, batch: ColumnSet, index: int) -> bool:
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


class Staging:
    def __init__(self, session: Session, limits: Limits) -> None:
        self._session, self._replica, self._limits = session, session.replica, limits
        self._stage: _Stage | None = None
        self._revision = 0
        self._first_id = self._count = self._room = 0
        self._versions: dict[int, int] = {}  # by index
        self._episodes: dict[int, Any] = {}
        self._misses = 0
        self._busy = False

    def write(self, data: Any, options: WriteOptions) -> np.ndarray | None:
        for other in astuple(options)[2:]:  # so that a new keyword takes the full path
            if other is not None:
                return None
        version, episode = options.version, options.episode
        if version is not None and (type(version) is not int or not 0 <= version < 2**53):
            return None
        if episode is not None and (type(episode) is not int or not 0 <= episode < 2**63):
            return None
        if type(data) is dict:
            batch, count = None, 1
        elif type(data) is Batch and version is episode is None:
            batch = columns_of(data)
            if not batch.meta.is_empty():
                return None
            count = batch.length
        else:
            return None
        # Holding signals back would double the cost of a write. So a handler may run at any call below, and
        # use the buffer. `_busy` keeps it off the stage, and whatever else it does ends in a flush.
        with self._replica.lock:
            if self._busy:
                return None
            try:
                self._busy = True
                if not 0 < count <= self._room - self._count and not self._begin(data, count):
                    return None
                stage, index = self._stage, self._count
                assert stage is not None
                if not (stage.add_record(data, index) if batch is None else stage.add_batch(batch, index)):
                    with self._session:
                        self._stage, self._room = None, 0
                    return None
                if not self._room:
                    return None
                # No call from here to the count, and so no handler.
                if version is not None:
                    self._versions[index] = version
                if episode is not None:
                    self._episodes[index] = episode
                first_id, self._count = self._first_id + index, index + count
            finally:
                self._busy = False
            self._replica.changes.notify()
            return np.arange(first_id, first_id + count)

    def _begin(self, data: Any, count: int) -> bool:
        with self._session:
            state = self._replica.state
            sure = room.guaranteed_capacity(state)
            if not 0 < count <= min(sure, _MOST_RECORDS // 4):
                return False
            if self._stage is None or self._revision != state.revision:
                self._stage, self._revision = self._learn(data), state.revision
            if self._stage is None or count > self._stage.size // 4:
                return False
            self._first_id, self._room = state.next_id, min(sure, self._stage.size)
            self._replica.flush_stage = self._flush
            return True

    def _learn(self, data: Any) -> _Stage | None:
        """Check one write in full. All with the same layout then pass too."""
        self._misses += 1
        if self._misses > 4 and self._misses % 256:  # where layouts keep changing, trying is a waste
            return None
        record = data if type(data) is dict else None
        if record is not None and not all(map(_is_plain, record.values())):
            return None
        batch = intake.to_columns(data, self._limits)
        sizes = measure(batch, self._limits)
        cast = cast_fields(batch, self._replica.state.settings.fields, self._limits).columns
        for path, column in batch.columns.items():
            values = column.values
            is_odd_flag = path[0] in END_FLAGS and (values[0:1].size != 1 or values.dtype.kind not in "biuf")
            if column.kind == OBJECT or is_odd_flag or cast[path].layout() != column.layout():
                return None
        return _Stage(batch, sizes, record) if sizes[0] * _LEAST_RECORDS <= _STAGE_BYTES else None

    def _flush(self) -> None:
        stage, count = self._stage, self._count
        self._replica.flush_stage, self._count, self._room = None, 0, 0
        if stage is None or not count:
            return
        if count >= _LEAST_RECORDS:
            self._misses = 0
        batch = ColumnSet(
            {path: Column(c.kind, c.values[:count]) for path, c in stage.columns.items()}, count
        )
        if self._versions:
            batch.meta.versions = np.array([self._versions.get(index, -1) for index in range(count)])
        if self._episodes:
            batch.meta.episode_keys = np.array([self._episodes.get(index) for index in range(count)], object)
        self._versions, self._episodes = {}, {}
        self._session.commit(
            write_entry(batch, stage.sizes, self._replica.state.settings, None, False), batch
        )


def _layout(value: Any) -> tuple[Any, ...] | None:
    return (value.shape, value.dtype) if type(value) is np.ndarray else None


def _is_plain(value: Any) -> bool:
    """Whether the type alone, or for an array its dtype and shape, says how the value is stored."""
    return type(value) in (np.ndarray, float, int, bool) or (
        isinstance(value, np.generic) and value.dtype.kind in "biufc"
    )
