"""verl's `DataProto` to and from `Batch`. The backend for its trainer is in the module `transfer_queue`."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from verl import DataProto

from rollstore import Batch, RecordError
from rollstore_contrib.frameworks._values import Values, object_array

__all__ = ["to_batch", "to_data_proto"]

_NOTES = "_verl"  # the field with the dtypes of `non_tensor_batch`, and with `meta_info`
_SWITCH = "pass allow_pickle=True"
# These sum up one batch, so they are wrong for any other choice of its records.
_OF_ONE_BATCH = ("global_token_num", "images_seqlens", "metrics", "timing")


def to_batch(data: Any, *, allow_pickle: bool = False) -> Batch:
    """One record for each row of a `DataProto`, with a field for each tensor and non-tensor column."""
    values = Values(allow_pickle, _SWITCH)
    columns = {} if data.batch is None else dict(data.batch.items())
    if twice := sorted(columns.keys() & data.non_tensor_batch.keys()):
        raise RecordError(f"{twice[0]!r} is in both batch and non_tensor_batch")
    for name, array in data.non_tensor_batch.items():
        columns[name] = (
            [values.stored(row, name) for row in array.tolist()] if array.dtype.kind in "OUS" else array
        )
    notes = {
        # Lists, because names may have dots. One object array may have several axes.
        "non_tensor": [[name, array.dtype.str, array.ndim] for name, array in data.non_tensor_batch.items()],
        "meta_info": values.stored(
            {name: value for name, value in data.meta_info.items() if name not in _OF_ONE_BATCH}, "meta_info"
        ),
    }
    return Batch(columns | {_NOTES: [notes] * len(data)})


def to_data_proto(batch: Batch, *, allow_pickle: bool = False) -> Any:
    """Columns go back where `to_batch` found them. Of the others, numbers become tensors, jagged if their
    lengths differ. `meta_info` is that of the first record.
    """
    values, records = Values(allow_pickle, _SWITCH), batch.records()
    notes = [record.get(_NOTES, {}) for record in records]
    kinds = {name: (dtype, axes) for each in notes for name, dtype, axes in each.get("non_tensor", ())}
    tensors, others = {}, {}
    for name in batch.keys():  # noqa: SIM118 (a batch is no mapping)
        if name == _NOTES:
            continue
        rows = [record.get(name) for record in records]
        if name in kinds:
            others[name] = _array(rows, *kinds[name], values)
        elif (tensor := _tensor(rows, values)) is not None:
            tensors[name] = tensor
        else:
            others[name] = object_array(values.restored(rows))
    return DataProto(
        batch=TensorDict(tensors, batch_size=[len(batch)]) if tensors else None,
        non_tensor_batch=others,
        meta_info=values.restored(notes[0].get("meta_info", {})) if notes else {},
    )


def _array(rows: list[Any], dtype: str, axes: int, values: Values) -> np.ndarray:
    kind = np.dtype(dtype).kind
    if kind not in "OUS":
        whole = all(row is not None for row in rows) and len({np.shape(row) for row in rows}) == 1
        return np.array(rows) if whole else object_array(rows)
    rows = values.restored(rows)
    if kind != "O" and None not in rows:
        return np.array(rows)
    return object_array(rows) if axes == 1 else np.array(rows, object)


def _tensor(rows: list[Any], values: Values) -> Any:
    if all(isinstance(row, int | float | np.generic) for row in rows):
        return Batch({"column": rows}).to_torch()["column"]
    if not all(isinstance(row, np.ndarray) for row in rows):
        return None
    tensors = values.restored(rows)
    shapes = {tensor.shape for tensor in tensors}
    if len(shapes) == 1:
        return torch.stack(tensors)
    axes = zip(*shapes, strict=False)
    if len({len(shape) for shape in shapes}) == 1 and sum(len(set(sizes)) > 1 for sizes in axes) == 1:
        return torch.nested.as_nested_tensor(tensors, layout=torch.jagged)
    return None
