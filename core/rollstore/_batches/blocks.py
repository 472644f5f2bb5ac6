"""Columns with two leading axes, such as [time, environment] or [window, step], as one record for each."""

from typing import Any

import numpy as np

from rollstore._base.errors import RecordError
from rollstore._batches.per_record import episode_keys_of
from rollstore._records.column_set import ColumnSet, no_records
from rollstore._records.columns import ARRAY, OBJECT, SCALAR, Column, Columns, bad_field, column_of
from rollstore._records.values import Path


def flattened(path: Path, column: Column, shape: tuple[int, ...], axes: str) -> Column:
    """Raises RecordError unless the column's first two axes have this shape. `axes` says what they are."""
    if column.kind != OBJECT:
        if column.shape[:2] == shape:
            rest = column.shape[2:]
            return column.reshaped(ARRAY if rest else SCALAR, (shape[0] * shape[1], *rest))
        found = f"shape {column.shape}"
    elif len(values := column.values) == shape[0] and all(_length(row) == shape[1] for row in values):
        return column_of([item for row in values for item in row])
    else:
        found = f"{len(values)} rows, or rows of another length"
    raise bad_field(None, path, f"expected [{axes}, ...] = [{shape[0]}, {shape[1]}, ...], got {found}")


def _length(row: Any) -> int | None:
    return len(row) if isinstance(row, list) or (isinstance(row, np.ndarray) and row.ndim) else None


def steps_of(columns: Columns, episode: Any) -> ColumnSet:
    """The steps of a [time, environment] block, each with the key of its environment."""
    if not columns:
        raise RecordError("a block needs at least one field")
    first_path, first = next(iter(columns.items()))
    if not first.shape[0]:
        return no_records()
    width = first.shape[1] if len(first.shape) > 1 else _length(first.values[0])
    if width is None:
        raise bad_field(None, first_path, "expected [time, environment, ...], got only one axis")
    shape = (first.shape[0], width)
    flat = {path: flattened(path, column, shape, "time, environment") for path, column in columns.items()}
    keys = np.arange(width) if episode is None else episode
    if isinstance(keys, str) or not hasattr(keys, "__len__") or len(keys) != width:
        raise RecordError(f"episode takes a key for each of the {width} environments, got {episode!r}")
    checked = episode_keys_of(keys, width)
    if len(set(named := [key for key in checked.tolist() if key is not None])) < len(named):
        raise RecordError(f"each environment needs a key of its own, got episode={episode!r}")
    steps = ColumnSet(flat, shape[0] * width)
    steps.meta.episode_keys = np.tile(checked, shape[0])
    return steps


def refuse_one_key(given: ColumnSet, written: ColumnSet) -> None:
    """One key for a whole block would link each environment's step to that of the next environment."""
    # The batches that hooks get have keys too, but also ids or steps.
    if given.meta.episode_keys is None or given.meta.ids is not None or given.meta.steps is not None:
        return
    keys = set(written.metadata("episode_keys").tolist())
    if len(keys) == 1 and None not in keys and len(set(given.meta.episode_keys.tolist())) > 1:
        raise RecordError(
            "one episode key would join the environments of this block: give Batch.from_block a key for "
            "each, and write it without episode=. Nothing was written."
        )
