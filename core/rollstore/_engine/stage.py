"""Gathers single records of one flat layout, so that many of them share the cost of one write."""

from typing import Any

import numpy as np

from rollstore._records.batch import Batch
from rollstore._records.columns import ARRAY, Column, column_of
from rollstore._records.dtypes import is_numeric

_MAX_RECORD_BYTES = 4096  # above this, the extra copy costs more than it saves


class Stage:
    def __init__(self, layout: list[tuple[str, type, Any, Any]]) -> None:
        self._layout = layout
        self._values: list[Any] = []  # record after record
        self.versions: list[int] = []
        self.episodes: list[Any] = []

    @classmethod
    def like(cls, record: dict[str, Any]) -> "Stage | None":
        """A stage for records like this one, which has passed all checks; None if it is not that simple."""
        layout: list[tuple[str, type, Any, Any]] = []
        for name, value in record.items():
            kind = type(value)
            if kind is np.ndarray and is_numeric(value.dtype) and 0 < value.nbytes <= _MAX_RECORD_BYTES:
                layout.append((name, kind, value.dtype, value.shape))
            elif kind in (float, int, bool) or (
                isinstance(value, np.generic) and value.dtype.kind in "biufc"
            ):
                layout.append((name, kind, None, None))
            else:
                return None
        return cls(layout)

    def add(self, record: dict[str, Any], version: int, episode: Any) -> bool:
        if len(record) != len(self._layout):
            return False
        values = []
        for name, kind, dtype, shape in self._layout:
            value = record.get(name)
            if type(value) is not kind:
                return False
            if dtype is None:
                values.append(value)
            elif value.shape == shape and (value.dtype is dtype or value.dtype == dtype):  # type: ignore[attr-defined]
                values.append(value.tobytes())  # type: ignore[attr-defined]
            else:
                return False
        self._values += values
        self.versions.append(version)
        self.episodes.append(episode)
        return True

    def drain(self) -> Batch:
        count, width = len(self.versions), len(self._layout)
        columns = {}
        for place, (name, _, dtype, shape) in enumerate(self._layout):
            values = self._values[place::width]
            if dtype is None:
                columns[(name,)] = column_of(values)
            else:
                columns[(name,)] = Column(ARRAY, np.ndarray((count, *shape), dtype, b"".join(values)))
        batch = Batch._of(columns, count)  # type: ignore[arg-type]
        if self.versions.count(-1) < count:
            batch._meta["versions"] = np.array(self.versions)
        if self.episodes.count(None) < count:
            batch._meta["episodes"] = np.array(self.episodes, object)
        self._values, self.versions, self.episodes = [], [], []
        return batch
