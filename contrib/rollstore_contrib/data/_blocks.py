"""Some rows of a source as columns, and where they came from.

A column is an array along its first axis, a list by row, or a dict of columns.
"""

import dataclasses
import datetime
import decimal
import enum
import uuid
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollstore_contrib.data._format import DataError

BLOCK_ROWS = 4096
BLOCK_BYTES = 4 << 20


class _Gap(enum.Enum):
    ABSENT = 0


ABSENT = _Gap.ABSENT
"""Stands in a list for a field that the row lacks."""


@dataclasses.dataclass
class Block:
    columns: dict[str, Any]
    length: int
    source: str = ""
    unit: str = "row"
    places: Sequence[int] = ()
    origin: int = 0  # tells sources apart, even those of one name
    entry: int = 0  # its place in the list that the user gave
    rectangular: bool = False  # from arrays, whose rows cannot differ in length
    from_text: bool = False  # its arrays have no dtypes of their own
    layout: str | None = None
    fields: Mapping[str, str] | None = None  # these two as in `Steps`
    episode: Hashable = None
    agents: list[Any] | None = None  # by row, while the columns get their types
    agent: Hashable = None  # if there is only one
    transitions: bool = False

    @classmethod
    def of_columns(cls, columns: dict[str, Any]) -> "Block":
        lengths = {name: length_of(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
            raise ValueError(f"the columns differ in length: {listed}")
        return cls(columns, max(lengths.values(), default=0))

    @classmethod
    def of_records(cls, records: Sequence[Mapping[str, Any]]) -> "Block":
        names = dict.fromkeys(name for record in records for name in record)
        return cls({name: [record.get(name, ABSENT) for record in records] for name in names}, len(records))

    def records(self) -> list[dict[str, Any]]:
        return items_of(self.columns) if self.columns else [{} for _ in range(self.length)]

    def parts(self, rows: int) -> Iterator["Block"]:
        return (self.part(start, start + rows) for start in range(0, self.length, rows))

    def part(self, start: int, stop: int) -> "Block":
        rows, length = slice(start, stop), min(stop, self.length) - start
        return dataclasses.replace(
            self, columns=take(self.columns, rows), length=length, places=self.places[rows]
        )

    def selection(self, rows: np.ndarray) -> "Block":
        places = [self.places[row] for row in rows.tolist()]
        return dataclasses.replace(self, columns=take(self.columns, rows), length=len(rows), places=places)

    def followed_by(self, other: "Block") -> "Block":
        joined = Block.of_records(self.records() + other.records())
        return Block(joined.columns, joined.length, self.source, self.unit, [*self.places, *other.places])

    def error(self, row: int, cause: str) -> DataError:
        return DataError(f"{self.source}, {self.unit} {self.places[row]}: {cause}. Nothing was imported.")


def length_of(column: Any) -> int:
    return max(map(length_of, column.values()), default=0) if isinstance(column, dict) else len(column)


def take(column: Any, rows: slice | np.ndarray) -> Any:
    if isinstance(column, dict):
        return {name: take(part, rows) for name, part in column.items()}
    if isinstance(column, list) and not isinstance(rows, slice):
        return [column[row] for row in rows.tolist()]
    return column[rows]


def items_of(column: Any) -> list[Any]:
    if not isinstance(column, dict):
        return list(column)
    return [
        {name: item for name, item in zip(column, row, strict=True) if item is not ABSENT}
        for row in zip(*map(items_of, column.values()), strict=True)
    ]


def is_dense(column: Any) -> bool:
    return all(map(is_dense, column.values())) if isinstance(column, dict) else isinstance(column, np.ndarray)


def is_gap(item: Any) -> bool:
    return item is None or item is ABSENT


def weight(value: Any) -> int:
    """Roughly the bytes that a value takes, judged by the ends of its lists."""
    if isinstance(value, list):
        ends = value if len(value) <= 2 else [value[0], value[-1]]
        return 8 + len(value) * sum(map(weight, ends)) // max(len(ends), 1)
    if isinstance(value, dict):
        return 8 + sum(map(weight, value.values()))
    if isinstance(value, str | bytes):
        return 8 + len(value)
    return value.nbytes if isinstance(value, np.ndarray) else 8


def rows_per_block(row_bytes: float) -> int:
    return max(1, min(BLOCK_ROWS, int(BLOCK_BYTES / max(row_bytes, 1))))


def storable(value: Any) -> Any:
    """The values of databases and data frames, in the types that a record may hold."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind == "O"):
        return [storable(item) for item in value]
    if isinstance(value, dict):
        return {key: storable(item) for key, item in value.items()}
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, memoryview):
        return bytes(value)
    return str(value) if isinstance(value, uuid.UUID) else value


def column_of(values: Any) -> Any:
    """A column from what NumPy, pandas or a user holds."""
    if isinstance(values, Mapping):
        return {str(name): column_of(part) for name, part in values.items()}
    if hasattr(values, "detach"):  # a tensor
        values = values.detach().cpu()
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        if values.dtype.names:
            return {name: column_of(values[name]) for name in values.dtype.names}
        if values.dtype.kind not in "OUST":
            return values
        values = values.tolist()
    return storable(list(values))
