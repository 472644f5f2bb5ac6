"""Records whose large values are frames, each stored once and perhaps compressed."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import msgspec
import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._format.compression import fill_from
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import ARRAY, OBJECT, Column, objects
from rollstore._records.frames import Form, Framed, framed_in, replaced
from rollstore._records.values import Path

MOST_BYTES = 256 << 20
"""What the frames of one chunk may expand to. A larger record is stored as it is."""

REFERENCE = np.dtype("<u4")
"""A frame is named by three of these: its offset among the chunk's frames, its stored size, its digest."""

Forms = dict[Path, Form]
Fetch = Callable[[np.ndarray, np.ndarray], Sequence[bytes | memoryview]]
"""Gives stored frames, for the ascending numbers of their chunks and their references."""


class Packed(msgspec.Struct, eq=False, gc=False):
    records: ColumnSet  # with references: `[records, frames, 3]` for a column in `forms`, or in a `Framed`
    forms: Forms
    frames: bytes | memoryview
    start: int | None = None  # if it holds one field, as in `FieldValues`
    source: ColumnSet | None = None  # the writer has the plain values

    def __len__(self) -> int:
        return self.records.length

    def values(self, indices: np.ndarray | slice, fields: Container[str] | None = None) -> ColumnSet:
        """Copies of some records. Only their frames are decompressed."""
        records, frames = self.records.only(fields).take(indices).copy(), memoryview(self.frames)

        def fetch(_: np.ndarray, references: np.ndarray) -> list[memoryview]:
            return [frames[offset : offset + size] for offset, size, _ in references.tolist()]

        return unpacked(records, self.forms, np.zeros(records.length, np.int64), fetch)


def check_form(form: Form) -> None:
    """Raise ValueError unless a writer could have made it."""
    if min(form.shape, default=0) <= 0 or not 0 <= (form.axis or 0) < len(form.shape):
        raise ValueError("the shape of a frame is malformed")
    try:
        if not 0 < form.nbytes <= MOST_BYTES:
            raise ValueError(f"it claims a value of {form.nbytes:,} bytes")
    except TypeError as error:
        raise ValueError(str(error)) from None


def check_columns(forms: Forms, length: int, layouts: dict[Path, tuple[Any, ...]]) -> None:
    """Raise ValueError unless the columns with these layouts hold the references that the forms need."""
    for path, form in forms.items():
        check_form(form)
        if form.is_text or layouts.get(path) != (ARRAY, REFERENCE, (form.frame_count, 3)):
            raise ValueError(f"column {path!r} is malformed")
    if (size := length * sum(form.nbytes for form in forms.values())) > MOST_BYTES:
        raise ValueError(f"it claims {size:,} bytes of frames")


class _Fetched:
    def __init__(self, stored: Sequence[bytes | memoryview]) -> None:
        self._stored = stored

    def fill(self, numbers: np.ndarray, out: np.ndarray) -> None:
        fill_from(self._stored, numbers, out)


def unpacked(records: ColumnSet, forms: Forms, chunks: np.ndarray, fetch: Fetch) -> ColumnSet:
    """Put the values in place of the references. `chunks` numbers the chunk that each record is from."""
    dense = {path: column.values for path, column in records.columns.items() if path in forms}
    singles = [
        (index, framed)
        for column in records.columns.values()
        if column.kind == OBJECT
        for index, item in enumerate(column.values)
        for framed in framed_in(item)
    ]
    if not dense and not singles:
        return records
    references = [*(each.reshape(-1, 3) for each in dense.values()), *(each.numbers for _, each in singles)]
    owners = [np.repeat(chunks, each.shape[1]) for each in dense.values()]
    owners += [np.full(len(each.numbers), chunks[index]) for index, each in singles]
    all_references, all_owners = np.concatenate(references), np.concatenate(owners)
    _, first, numbers = np.unique(all_owners << 32 | all_references[:, 0], True, True)
    frames = _Fetched(fetch(all_owners[first], all_references[first]))
    pieces = iter(np.split(numbers, np.cumsum([len(each) for each in references[:-1]], dtype=int)))
    columns = dict(records.columns)
    for path in dense:
        columns[path] = Column(ARRAY, forms[path].assemble(next(pieces).reshape(records.length, -1), frames))

    def value_of(value: Any) -> Any:
        return Framed(value.form, next(pieces)).value(frames) if type(value) is Framed else value

    try:
        for path, column in records.columns.items() if singles else ():
            if column.kind == OBJECT:
                columns[path] = objects((replaced(item, value_of) for item in column.values), records.length)
    except UnicodeDecodeError as error:
        raise CorruptionError(f"a frame is malformed: {error}") from None
    return ColumnSet(columns, records.length)


def check_singles(singles: list[Framed]) -> None:
    """Raise ValueError unless these values, which are all of one chunk or record, are within the bound."""
    for framed in singles:
        check_form(framed.form)
        if len(framed.numbers) != framed.form.frame_count:
            raise ValueError("a value lacks frames")
    if (size := sum(framed.form.nbytes for framed in singles)) > MOST_BYTES:
        raise ValueError(f"it claims {size:,} bytes of frames")
