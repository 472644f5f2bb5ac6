"""Columns as PyTorch tensors, as TensorDicts and as Arrow tables."""

from typing import Any

import numpy as np

from rollstore._base.errors import RecordError
from rollstore._base.names import require
from rollstore._records.dtypes import is_ml_dtype, is_numeric


def to_torch(columns: dict[str, Any], device: Any, float_dtype: Any) -> dict[str, Any]:
    torch = require("torch", "Batch.to_torch")

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        if isinstance(value, list):
            return [convert(item) for item in value]
        if not isinstance(value, np.ndarray) or not is_numeric(value.dtype):
            return value
        if is_ml_dtype(value.dtype):
            bits = np.require(value, requirements=["C", "W"]).view(f"i{value.itemsize}")
            tensor = torch.from_numpy(bits).view(getattr(torch, value.dtype.name))
        else:
            tensor = torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
        return tensor.to(device=device, dtype=float_dtype if tensor.is_floating_point() else None)

    return {name: convert(column) for name, column in columns.items()}


def to_tensordict(columns: dict[str, Any], length: int, device: Any, float_dtype: Any) -> Any:
    library, torch = require("tensordict", "Batch.to_tensordict"), require("torch", "Batch.to_tensordict")

    def is_jagged(rows: Any) -> bool:
        tensors = all(isinstance(row, torch.Tensor) and row.ndim for row in rows)
        return tensors and len({(row.dtype, row.shape[1:]) for row in rows}) == 1

    def convert(column: Any) -> Any:
        if isinstance(column, dict):
            return library.TensorDict({key: convert(part) for key, part in column.items()}, [length], device)
        if isinstance(column, torch.Tensor):
            return column
        if not length:
            return torch.empty(0)
        if is_jagged(column):
            return torch.nested.nested_tensor(column, layout=torch.jagged)
        return library.NonTensorStack(*(library.NonTensorData(row, batch_size=[]) for row in column))

    return convert(to_torch(columns, device, float_dtype))


def to_arrow(columns: dict[str, Any]) -> Any:
    arrow = require("pyarrow", "Batch.to_arrow")

    def convert(column: Any) -> Any:
        if isinstance(column, dict):
            return arrow.StructArray.from_arrays([convert(part) for part in column.values()], list(column))
        if isinstance(column, list):
            return arrow.array([_for_arrow(item) for item in column])
        # Nested lists, because Arrow's tensor type refuses bool and misreads strided views.
        array = arrow.array(_for_arrow(column.reshape(-1)))
        for axis in range(column.ndim - 1, 0, -1):
            count, width = int(np.prod(column.shape[:axis])), column.shape[axis]
            if width:
                array = arrow.FixedSizeListArray.from_arrays(array, width)
            else:
                array = arrow.ListArray.from_arrays(np.zeros(count + 1, np.int32), array)
        return array

    converted = {}
    for name, column in columns.items():
        try:
            converted[name] = convert(column)
        except (arrow.ArrowException, TypeError, OverflowError) as error:
            raise RecordError(f"field {name!r} has no Arrow type: {error}") from error
    return arrow.table(converted)


def _for_arrow(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _for_arrow(item) for key, item in value.items()}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return [_for_arrow(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        dtype = np.dtype(np.float32) if is_ml_dtype(value.dtype) else value.dtype.newbyteorder("=")
        return np.asarray(value, dtype)[()]
    return value
