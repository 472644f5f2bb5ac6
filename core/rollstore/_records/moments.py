"""The mean, spread and extremes of a field, in a form that can be merged without losing precision."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from rollstore._base.errors import RecordError
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, stacked
from rollstore._records.dtypes import is_numeric
from rollstore._records.values import MISSING


class Moments(msgspec.Struct, eq=False):
    """Each array has the shape of one value."""

    count: int
    mean: np.ndarray
    squares: np.ndarray  # of the distances from the mean, added up
    least: np.ndarray
    most: np.ndarray


def moments_of(batch: ColumnSet, field: str) -> Moments | None:
    """Of the records that have the field; None if none has."""
    if (path := batch.path_of(field)) is None:
        return None
    if len(below := batch.below(path)) > 1 or path not in below:
        example = ".".join(max(below))
        raise RecordError(f"field {field!r} is a mapping: ask for each of its fields, such as {example!r}")
    values: np.ndarray | None = below[path].values
    if below[path].kind == OBJECT:
        if not (items := [item for item in below[path].items() if item is not MISSING and item is not None]):
            return None
        values = _stacked(items)
    if values is None or not is_numeric(values.dtype) or values.dtype.kind == "c":
        raise _unfit(field)
    values = values.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        least, most, mean = values.min(axis=0), values.max(axis=0), values.mean(axis=0)
        values -= mean
        squares = np.einsum("i...,i...->...", values, values)
    return Moments(len(values), *map(np.asarray, (mean, squares, least, most)))


def _stacked(items: list[Any]) -> np.ndarray | None:
    try:
        return stacked([np.asarray(item) for item in items])
    except ValueError:  # lists of uneven lengths
        return None


def merged(parts: Iterable[Moments | None], field: str) -> Moments | None:
    whole = None
    for part in parts:
        if part is not None:
            if whole is not None and whole.mean.shape != part.mean.shape:
                raise _unfit(field)
            whole = part if whole is None else _both(whole, part)
    return whole


def _both(one: Moments, other: Moments) -> Moments:
    count = one.count + other.count
    with np.errstate(invalid="ignore", over="ignore"):
        step = other.mean - one.mean
        mean = one.mean + step * (other.count / count)
        squares = one.squares + other.squares + step * step * (one.count * other.count / count)
    extremes = np.minimum(one.least, other.least), np.maximum(one.most, other.most)
    return Moments(count, *map(np.asarray, (mean, squares, *extremes)))


def _unfit(field: str) -> RecordError:
    return RecordError(f"a summary needs {field!r} as real numbers of one shape in every record that has it")


def summary_of(moments: Moments | None) -> dict[str, Any]:
    """As users get it, in arrays of their own."""
    if moments is None:
        return {"count": 0} | dict.fromkeys(["mean", "std", "min", "max"], np.float64("nan"))
    std = np.sqrt(moments.squares / moments.count)
    found = {"mean": moments.mean, "std": std, "min": moments.least, "max": moments.most}
    return {"count": moments.count} | {name: np.array(values)[()] for name, values in found.items()}
