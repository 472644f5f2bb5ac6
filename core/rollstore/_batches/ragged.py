"""Arrays of unequal lengths, one for each record, as one array."""

import contextlib
from typing import Any

import numpy as np

from rollstore._base.errors import RecordError
from rollstore._records.columns import OBJECT, Columns
from rollstore._records.dtypes import common_dtype, is_numeric
from rollstore._records.values import MISSING

Empties = dict[str, np.ndarray]
"""For each field that a record may lack, an array of length 0 with the dtype and shape of the others."""


def arrays_of(name: str, column: Any) -> list[np.ndarray]:
    """A record that holds None, as one without images may, gets an empty array."""
    arrays = None
    if not isinstance(column, dict):
        try:
            arrays = [np.asarray(() if item is None else item) for item in column]
        except ValueError:
            raise RecordError(f"field {name!r} holds arrays of several shapes in one record") from None
    if arrays is None or not all(array.ndim and is_numeric(array.dtype) for array in arrays):
        raise RecordError(f"field {name!r} is not a numeric array in every record")
    return arrays


def empties_of(columns: Columns) -> Empties:
    return {".".join(path): _empty_like(own.values) for path, own in columns.items() if own.kind == OBJECT}


def _empty_like(items: np.ndarray) -> np.ndarray:
    for item in items:
        if isinstance(item, list) or (isinstance(item, np.ndarray) and item.ndim):
            if not len(item):
                continue
            with contextlib.suppress(RecordError):
                return arrays_of("", [item[:1]])[0][:0].copy()
        if item is not None and item is not MISSING:
            break
    return np.zeros(0)


def layout_of(name: str, arrays: list[np.ndarray], verb: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The dtype that holds them all, and their shape after the first axis."""
    # An empty list has no dtype or shape to offer.
    filled = [array for array in arrays if len(array)]
    filled = filled or [array for array in arrays if array.ndim > 1 or array.dtype != float]
    if len({array.shape[1:] for array in filled}) > 1:
        raise RecordError(f"field {name!r} can be {verb} only along its first axis, but others differ")
    dtype = common_dtype({array.dtype for array in filled} or {np.dtype(float)})
    return dtype, filled[0].shape[1:] if filled else ()


def packed(
    arrays: list[np.ndarray], dtype: np.dtype[Any], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.cumsum([0, *map(len, arrays)])
    values = np.empty((offsets[-1], *shape), dtype)
    for start, array in zip(offsets.tolist(), arrays, strict=False):
        if len(array):
            values[start : start + len(array)] = array
    return values, offsets.astype(np.int32 if offsets[-1] < 2**31 else np.int64)


def lengths_of(name: str, column: Any) -> np.ndarray:
    """As an index has them: a number is its own length, and a record without a value has none."""
    if isinstance(column, np.ndarray) and is_numeric(column.dtype):
        lengths = column.astype(float) if column.ndim == 1 else np.full(len(column), float(column.shape[1]))
    elif isinstance(column, dict) or any(isinstance(item, str | dict) for item in column):
        raise RecordError(f"field {name!r} has no length to count: it must hold arrays, lists or numbers")
    else:
        lengths = np.array([_length(item) for item in column], float)
    return np.where(lengths > 0, np.minimum(lengths, 2.0**53), 0)


def _length(item: Any) -> float:
    has_items = isinstance(item, list | bytes) or np.ndim(item) > 0
    return len(item) if has_items else 0 if item is None else float(item)
