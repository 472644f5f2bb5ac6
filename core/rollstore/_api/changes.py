"""Checks the arguments of `update`, `mark` and `rewind`."""

from typing import Any

import numpy as np

from rollstore._api.reads import subscription_name
from rollstore._base.arguments import whole_number
from rollstore._base.errors import ConfigError, RecordError
from rollstore._batches.batch import Batch, columns_of
from rollstore._batches.blocks import flattened
from rollstore._batches.intake import WriteOptions, attach_metadata, shaped_ids
from rollstore._engine import commands
from rollstore._engine.interface import Change
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, Column, bad_field, columns_of_mapping, holds_columns
from rollstore._records.flags import END_FLAGS
from rollstore._records.values import Limits, Path


def change_of(ids: Any, columns: Any, limits: Limits, version: Any = None) -> Change | None:
    """None if there are no ids. What depends on the stored records and settings is checked by the engine."""
    shaped = shaped_ids(ids)
    checked = shaped.reshape(-1)
    if not isinstance(columns, Batch) and not holds_columns(columns):
        raise RecordError(
            f"update takes columns by name, or a Batch, got {type(columns).__name__}. Nothing was changed."
        )
    found = columns_of(columns).columns if isinstance(columns, Batch) else columns_of_mapping(columns, limits)
    if shaped.ndim == 2:
        found = {path: _for_each_step(path, column, shaped.shape) for path, column in found.items()}
    for path, column in found.items():
        if column.shape[0] != len(checked):
            raise bad_field(None, path, f"{len(checked)} ids need as many values, got {column.shape[0]}")
        if path[0] in END_FLAGS:
            raise bad_field(None, path, "an end flag cannot be updated, since it decides the episodes")
    if not len(checked):
        return None
    values = ColumnSet(found, len(checked))
    if not found or len(values.top_level_names()) < len(list(columns.keys())):
        raise RecordError(
            "update needs at least one field, and a value for each id in every field. Nothing was changed."
        )
    if len(real := np.flatnonzero(checked >= 0)) < len(checked):  # without the padding
        checked, values = checked[real], values.take(real)
        if not len(checked):
            return None
    for name in {path[0] for path, column in found.items() if column.kind == OBJECT}:
        if not (present := values.only({name}).present(name)).all():
            raise bad_field(int(present.argmin()), (name,), "an update needs a value for each id")
    attach_metadata(values, WriteOptions(version=version))
    return Change(checked, values)


def _for_each_step(path: Path, column: Column, shape: tuple[int, ...]) -> Column:
    """With ids of the shape [n, steps], a column has those two axes, or already one value for each id."""
    is_flat = column.shape[0] == shape[0] * shape[1] and column.shape[:2] != shape
    return column if is_flat else flattened(path, column, shape, "window, step")


def mark_name(name: Any) -> str:
    if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
        raise ConfigError(f"a mark is named by text, such as 'step-40', got {name!r}")
    return str(name)


def mark_command(name: Any, subscription: Any) -> commands.Mark:
    return commands.Mark(mark_name(name), subscription_name(subscription))


def rewind_command(name: Any, subscription: Any, max_version: Any) -> commands.Rewind:
    version = None if max_version is None else whole_number("max_version", max_version, least=-1)
    return commands.Rewind(
        None if name is None else mark_name(name), subscription_name(subscription), version
    )
