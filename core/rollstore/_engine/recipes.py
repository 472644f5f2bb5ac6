"""Learns from one general read which columns a sample has, so that compiled code can give the same."""

from typing import Any, NamedTuple

import numpy as np

from rollstore._base.errors import RollstoreError
from rollstore._engine.replica import Replica
from rollstore._format.state.records import Records
from rollstore._format.state.selections import Selection
from rollstore._kernels import compiled
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import Columns
from rollstore._records.fields import ragged_paths
from rollstore._records.flags import unread_flags
from rollstore._records.values import Path
from rollstore._selection.read import Read
from rollstore._selection.sampling import for_sample
from rollstore._selection.units import NStepReturns, Unit, Windows, is_of_the_last_step

UNITS = frozenset({Unit, NStepReturns, Windows})
_native: Any = compiled
_REWARD, _DISCOUNT, _TERMINATED = ("reward",), ("discount",), ("terminated",)


class Outline(NamedTuple):
    paths: list[Path]
    kinds: list[int]
    ragged: frozenset[Path]
    length: int
    folds: bool
    powers: np.ndarray | None = None  # of gamma, for n-step returns
    return_dtype: np.dtype[Any] | None = None

    def recipe(self, pool: Columns) -> Any:
        if self.powers is None:
            return _native.Recipe([pool[path].values for path in self.paths], self.length, self.folds)
        sources = [path if path not in (_REWARD, _DISCOUNT) else None for path in self.paths]
        recipe = _native.Recipe([path and pool[path].values for path in sources], self.length)
        recipe.add_returns(
            [is_of_the_last_step(path[0]) for path in self.paths],
            self.paths.index(_REWARD) if _REWARD in self.paths else -1,
            self.paths.index(_DISCOUNT),
            pool[_REWARD].values,
            pool[_TERMINATED].values if _TERMINATED in pool else None,
            self.powers,
            self.return_dtype,
        )
        return recipe


def selection_of(read: Read, records: Records) -> Selection:
    return read.unit.select(records, for_sample(records, None, None), records.visible)


def outline_of(read: Read, replica: Replica, pool: Columns) -> Outline | None:
    """None if the general read has something to check or to refuse in each sample."""
    unit, records = read.unit, replica.state.records
    row = np.array([records.table.first])

    def gather(rows: np.ndarray, fields: Any) -> ColumnSet:
        return replica.gather(row.repeat(len(rows)), fields, True)  # its window may not be complete

    if type(unit) is not Unit and unread_flags(gather(row, None)):
        return None
    try:
        example = unit.assemble(
            selection_of(read, records), row, gather, read.fields, np.random.default_rng(0)
        )
    except RollstoreError:
        return None
    paths, kinds = list(example.columns), [column.kind for column in example.columns.values()]
    ragged = ragged_paths(example, replica.state.settings.fields)
    if not isinstance(unit, NStepReturns):
        folds = isinstance(unit, Windows)
        return Outline(paths, kinds, ragged, unit.length if isinstance(unit, Windows) else 1, folds)
    if any(
        pool[path].values.dtype not in _native.READABLE_DTYPES for path in {_REWARD, _TERMINATED} & {*pool}
    ):
        return None
    dtype = example.columns[_DISCOUNT].values.dtype
    return Outline(paths, kinds, ragged, unit.n, False, unit.gamma ** np.arange(unit.n + 1), dtype)
