"""Records that hold many steps, and columns with an entry for the reset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore_contrib.data._blocks import Block, column_of, length_of, take
from rollstore_contrib.data._names import FLAGS, usual_field

INFOS = ("info", "infos")


def is_series(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(map(is_series, value.values()))
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def series_block(record: Mapping[str, Any], mapped: Mapping[str, str | None] | None = None) -> Block:
    """A row for each step. A single value is repeated, but for an end flag, which comes last."""
    fields = {name: usual_field(name) for name in record} | dict(mapped or {})
    names = {field: name for name, field in fields.items() if name in record}
    counted = next((names[field] for field in ("reward", "action", "obs") if field in names), None)
    if counted is None:
        raise ValueError(f"the row has no obs, actions or rewards, but {', '.join(record)}")
    if not is_series(record[counted]):
        return Block.of_records([record])
    steps = length_of(record[counted])
    columns = {}
    for name, value in record.items():
        if is_series(value) and (fields[name] or length_of(value) in (steps, steps + 1)):
            columns[name] = value if isinstance(value, list) else column_of(value)
        elif fields[name] in FLAGS:
            columns[name] = [False] * (steps - 1) + [value] * bool(steps)
        else:
            columns[name] = [value] * steps
    return Block.of_columns(with_next_columns(columns, steps))


def with_next_columns(columns: dict[str, Any], steps: int) -> dict[str, Any]:
    """A column may have one more entry than there are steps: the one from the reset."""
    has_next = "next_obs" in map(usual_field, columns)
    for name, column in list(columns.items()):
        if length_of(column) != steps + 1:
            continue
        if usual_field(name) == "obs" and not has_next:
            columns[name], columns["next_obs"] = take(column, slice(steps)), take(column, slice(1, None))
        elif name in INFOS:
            columns[name] = take(column, slice(1, None))
        elif usual_field(name) is None:
            columns[name] = take(column, slice(steps))
            columns.setdefault(f"next_{name}", take(column, slice(1, None)))
    return columns
