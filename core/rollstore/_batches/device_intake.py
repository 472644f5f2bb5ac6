"""Turns records into columns for a buffer on a device, without a copy of their tensors to the host."""

import sys
from typing import Any

from rollstore._batches import intake
from rollstore._records import foreign, tensors
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import ARRAY, DeviceColumn
from rollstore._records.values import Limits, Path, Unsupported, as_mapping


def to_columns(data: Any, limits: Limits) -> ColumnSet:
    """The usual checks run on the records with a number in the place of each tensor."""
    if foreign.is_tensordict(data) and data.batch_dims:
        return intake.to_columns(data, limits)
    found: dict[Path, tensors.Tensor] = {}
    records = _without_tensors(list(data) if type(data) in (list, tuple) else [data], (), found, limits.depth)
    if not found:
        return intake.to_columns(data, limits)
    batch = intake.to_columns(records, limits)
    batch.columns.update({path: DeviceColumn.of(tensor, ARRAY) for path, tensor in found.items()})
    return batch


def _without_tensors(values: list[Any], path: Path, found: dict[Path, Any], depth: int) -> list[Any]:
    """One field of all records. Tensors that all of them have, in one shape, are stacked into `found`."""
    if path and all(map(tensors.is_off_host, values)):
        if len({(each.shape, each.dtype, each.device) for each in values}) > 1:
            return values
        try:
            stack = sys.modules["torch"].stack([tensors.bits(each.detach()) for each in values])
        except RuntimeError as error:
            if tensors.is_out_of_memory(error):
                return values
            raise
        found[path] = tensors.as_dtype(stack, values[0].dtype)
        return [0] * len(values)
    mappings = [_fields_of(value) for value in values] if depth else []
    if not mappings or not all(mappings):
        return values
    for name in [name for name in mappings[0] if all(name in each for each in mappings)]:
        items = _without_tensors([each[name] for each in mappings], (*path, name), found, depth - 1)
        for mapping, item in zip(mappings, items, strict=True):
            mapping[name] = item
    return mappings


def _fields_of(value: Any) -> dict[str, Any]:
    """A copy of a mapping with plain names. It is empty for anything else."""
    try:
        mapping = as_mapping(value) or {}
    except Unsupported:  # which the usual checks report
        return {}
    return dict(mapping) if all(type(name) is str for name in mapping) else {}
