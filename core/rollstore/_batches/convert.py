"""Columns as PyTorch tensors, as TensorDicts, as JAX arrays and as Arrow tables."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rollstore._base.errors import RecordError
from rollstore._base.names import require
from rollstore._records import tensors
from rollstore._records.dtypes import is_ml_dtype, is_numeric


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, convert) for item in value]
    return convert(value)


def to_torch(
    columns: dict[str, Any], device: Any, float_dtype: Any, non_blocking: bool = False
) -> dict[str, Any]:
    """From arrays and tensors. A device of None means the CPU."""
    torch = sys.modules.get("torch") or require("torch", "Batch.to_torch")

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray) and is_numeric(value.dtype):
            if device is not None and tensors.is_permuted(value):  # which a device undoes much faster
                return convert(torch.from_numpy(value)).contiguous()
            tensor = tensors.from_numpy(value)
        elif isinstance(value, torch.Tensor):
            tensor = value
        else:
            return value
        dtype = float_dtype if float_dtype is not None and tensor.is_floating_point() else None
        if dtype is None and (tensor.is_cpu if device is None else tensor.device == device):
            return tensor
        # Nothing would wait for a copy to the host that does not block.
        return tensor.to("cpu" if device is None else device, dtype, non_blocking and tensor.is_cpu)

    return _mapped(columns, convert)  # type: ignore[no-any-return]


def is_for_jax(device: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(device, jax.Device | jax.sharding.Sharding)


def to_jax(columns: dict[str, Any], device: Any) -> dict[str, Any]:
    """From arrays of NumPy and of JAX."""
    jax, arrays = require("jax", "Batch.to_jax"), []

    def is_array(value: Any) -> bool:
        return isinstance(value, np.ndarray | jax.Array) and is_numeric(value.dtype)

    def collect(value: Any) -> None:
        if is_array(value):
            arrays.append(value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("=")))

    _mapped(columns, collect)
    placed = iter(jax.device_put(arrays, device))  # one call costs much less than one for each
    return _mapped(columns, lambda value: next(placed) if is_array(value) else value)  # type: ignore[no-any-return]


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
