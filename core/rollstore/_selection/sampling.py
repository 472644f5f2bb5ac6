"""The units that a sample may pick. No rule of the log depends on them."""

from collections.abc import Hashable

import numpy as np

from rollstore._format.state.records import NO_VERSION, Records
from rollstore._format.state.selections import Filter, Mask, Selection, older_than
from rollstore._tables.indexes import PRESENCE, USES


def usable(records: Records, min_version: int | None) -> Mask:
    if min_version is None:
        return records.visible
    return lambda rows: records.visible(rows) & (records.version[rows] >= min_version)


def for_sample(records: Records, min_version: int | None, max_uses: int | None) -> Filter:
    is_usable = usable(records, min_version)

    def wanted(rows: np.ndarray) -> np.ndarray:
        return is_usable(rows) if max_uses is None else is_usable(rows) & (records.uses[rows] < max_uses)

    return Filter(
        ("sample", min_version is None, max_uses),
        PRESENCE | (USES if max_uses else 0),
        wanted,
        lambda rows: ~wanted(rows) & records.present(rows),
        passes_all=min_version is None and max_uses is None and records.count == records.table.count,
        before_indexing=None if min_version is None else lambda key: _move_floor(records, key, min_version),
    )


def _move_floor(records: Records, key: Hashable, floor: int) -> None:
    """Trainers raise min_version at every step, so score again only the rows that it newly shuts out."""
    indexes, passing = records.indexes, ("passing", key)
    old = indexes.version_floors.get(key, NO_VERSION)
    if floor < old:
        indexes.forget(key)
        indexes.forget(passing)
    elif floor > old:
        alive, versions = records.table.alive, records.version
        rows = older_than(records, floor, passing, PRESENCE, lambda r: alive[r] & (versions[r] >= old))
        indexes.touch_one(key, rows, PRESENCE)
        indexes.touch_one(passing, rows, PRESENCE)
    indexes.version_floors[key] = floor


class WindowSelection(Selection):
    """Runs of steps that overlap. The metadata of a run is that of its first step."""

    def __init__(
        self, records: Records, filter: Filter, length: int, may_shorten: bool, usable: Mask
    ) -> None:
        super().__init__(records, filter)
        self.shape = ("windows", length, may_shorten)
        self._length, self._may_shorten, self._usable = length, may_shorten, usable

    def steps(self, anchors: np.ndarray) -> np.ndarray:
        return self.records.episodes.windows(anchors, self._length)

    def eligible(self, rows: np.ndarray) -> np.ndarray:
        steps = self.steps(rows)
        usable = self._usable(steps.reshape(-1))
        mask: np.ndarray = self.filter.wanted(rows) & usable.reshape(steps.shape).all(axis=0)
        return mask if self._may_shorten or self._length == 1 else mask & (steps[-1] != steps[-2])

    def affected(self, rows: np.ndarray, change: int) -> np.ndarray:
        return self.records.episodes.with_earlier(rows, self._length - 1) if change & PRESENCE else rows
