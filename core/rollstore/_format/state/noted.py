"""The notes on one field, for every record."""

import numpy as np

from rollstore._format.notes import ABSENT, UNKNOWN, Notes
from rollstore._tables.table import Rows, Table


class NotedField:
    """Columns that hold what `Notes` do."""

    def __init__(self, table: Table, name: str) -> None:
        self._table, self._names = table, [f"{what}:{name}" for what in ("kind", "number", "digest")]
        self.kind = table.column(self._names[0], np.uint8, UNKNOWN)
        self.number = table.column(self._names[1], np.float64)
        self.digest = table.column(self._names[2], np.int64)

    def set(self, rows: Rows, notes: Notes, among: np.ndarray | None = None) -> None:
        """`among` gives the index of each row in the notes, if they are on more records."""
        for column, values in (
            (self.kind, notes.kinds),
            (self.number, notes.numbers),
            (self.digest, notes.digests),
        ):
            column[rows] = values if among is None or len(values) == 1 else values[among]

    def lacking(self, rows: np.ndarray) -> np.ndarray:
        """A mask of the rows that are not known to have the field."""
        return self.kind[rows] <= ABSENT

    def drop_columns(self) -> None:
        """When the settings no longer ask for the field."""
        for name in self._names:
            del self._table.columns[name]
