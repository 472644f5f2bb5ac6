"""What a read needs to know about a unit. The plain unit is one record."""

from collections.abc import Callable, Container
from typing import ClassVar

import numpy as np

from rollstore._batches.batch import Batch
from rollstore._format.entries import UnitName
from rollstore._format.state.records import Records
from rollstore._format.state.selections import SELECTIONS, Filter, Selection

Load = Callable[[np.ndarray, Container[str] | None], Batch]
"""Gives the payloads of some rows: all fields, or just the named ones."""


class Unit:
    _noun: ClassVar[str] = "records"
    _leased_as: ClassVar[UnitName | None] = "records"  # None where units overlap

    def _select(self, records: Records, filter: Filter) -> Selection:
        assert self._leased_as is not None
        return SELECTIONS[self._leased_as](records, filter)

    def _assemble(self, selection: Selection, rows: np.ndarray, load: Load) -> Batch:
        return load(rows, None)
