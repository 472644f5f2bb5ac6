"""What the log notes about a field, so that reads can wait for it and choose by it without any payload."""

import hashlib
from typing import Any

import msgspec
import numpy as np

from rollstore._format.entries import is_int64, require
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT
from rollstore._records.dtypes import is_numeric

# The kinds of value. A record's is UNKNOWN until it has been described.
UNKNOWN, ABSENT, OTHER, TEXT, LARGE_INT, NUMBER, LENGTH, FLOAT32, FLOAT16, BFLOAT16 = range(10)
NARROW_FLOATS = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16}
_EXACT_UP_TO = 2**53


class Notes(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """On one field of some records. Each array has a value for each record, or one for all."""

    kinds: np.ndarray
    numbers: np.ndarray  # the value of a number, the length of a sequence, or else 0
    digests: np.ndarray  # of text and of large integers, or else 0

    def check(self, count: int) -> None:
        """Raise ValueError unless it suits this many records."""
        require(all(len(each) in (1, count) for each in msgspec.structs.astuple(self)), "notes")
        require(
            self.kinds.dtype == np.uint8 and self.numbers.dtype == float and is_int64(self.digests), "notes"
        )
        require(((self.kinds > UNKNOWN) & (self.kinds <= BFLOAT16)).all(), "notes")


def note_value(value: Any) -> tuple[int, float, int]:
    """The kind, the number and the digest of one stored value."""
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        if (narrow := NARROW_FLOATS.get(value.dtype.name)) is not None:
            return narrow, float(value), 0
        value = value.item() if value.dtype.kind != "f" else float(value)
    if isinstance(value, str):
        return TEXT, 0, _digest(value)
    if isinstance(value, int) and abs(value) > _EXACT_UP_TO:
        return LARGE_INT, float(min(max(value, -(2**1023)), 2**1023)), _digest(hex(value))
    if isinstance(value, int | float):
        return NUMBER, float(value), 0
    return (LENGTH, len(value), 0) if isinstance(value, np.ndarray | list | bytes) else (OTHER, 0, 0)


def _digest(text: str) -> int:
    return int.from_bytes(
        hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little", signed=True
    )


def notes_on(batch: ColumnSet, name: str) -> Notes:
    """On the field of this name in each record. None counts as absent."""
    column = batch.columns.get((name,)) or batch.columns.get(batch.path_of(name) or ())
    if column is not None and column.kind != OBJECT and is_numeric((values := column.values).dtype):
        if values.ndim > 1:
            return _notes(LENGTH, values.shape[1], 0)
        if values.dtype.kind in "bf" or (
            values.dtype.kind in "iu" and (abs(values.astype(float)) < _EXACT_UP_TO).all()
        ):
            return _notes(NARROW_FLOATS.get(values.dtype.name, NUMBER), values, 0)
    lacking = batch.lacking(name)
    if column is None:
        return _notes(np.where(lacking, ABSENT, OTHER), 0, 0)
    kinds, numbers, digests = zip(*map(note_value, column.items()), strict=True)
    return _notes(np.where(lacking, ABSENT, kinds), numbers, digests)


def _notes(kinds: Any, numbers: Any, digests: Any) -> Notes:
    arrays = (
        np.array(values, dtype, ndmin=1)
        for values, dtype in ((kinds, np.uint8), (numbers, float), (digests, np.int64))
    )
    return Notes(*(values[:1] if (values == values[0]).all() else values for values in arrays))


def names_within(noted: tuple[str, ...], fields: set[str]) -> list[str]:
    """Those of the noted names that mean one of these top-level fields, or something inside it."""
    return [name for name in noted if any(name == field or name.startswith(f"{field}.") for field in fields)]
