"""One field of many records, in a form that gives each value back exactly as it was written."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
import numpy as np

from rollstore._base.errors import RecordError
from rollstore._records import foreign, tensors
from rollstore._records.dtypes import common_dtype, is_numeric
from rollstore._records.values import (
    MISSING,
    Limits,
    Path,
    Unsupported,
    all_stored_as_they_are,
    as_array,
    as_columns,
    as_mapping,
    as_rows,
    check_depth,
    copy_of,
    normalise,
    too_large,
)

# What one item of a column is. The numbers are part of the stored format.
ARRAY, SCALAR, PYTHON, OBJECT = range(4)

_PYTHON_DTYPES = {float: np.float64, int: np.int64, bool: np.bool_}
_MOST_STACKED_BYTES = Limits().record_bytes
_LARGE_BYTES = 64 << 10
_NUMBERS = (int, float, complex, np.ndarray, np.generic)


class Column(msgspec.Struct, gc=False):
    kind: int
    values: np.ndarray
    tensor: ClassVar[tensors.Tensor] = None  # see DeviceColumn

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def part(self, indices: np.ndarray | slice) -> "Column":
        return Column(self.kind, self.values[indices])

    def reshaped(self, kind: int, shape: tuple[int, ...]) -> "Column":
        return Column(kind, self.values.reshape(shape))

    def items(self) -> list[Any]:
        if self.kind in (PYTHON, OBJECT):
            return self.values.tolist()  # type: ignore[no-any-return]
        if self.kind == ARRAY and self.values.ndim == 1:
            return [self.values[index, ...] for index in range(len(self.values))]
        return list(self.values)

    def copy(self) -> "Column":
        if self.kind == OBJECT:
            return objects(map(copy_of, self.values), len(self.values))
        return Column(self.kind, self.values.copy())

    def present(self) -> np.ndarray:
        if self.kind == OBJECT:
            return np.fromiter((item is not MISSING for item in self.values), bool, len(self.values))
        return np.ones(self.shape[0], bool)

    def layout(self) -> tuple[Any, ...]:
        return self.kind, self.values.dtype, self.values.shape[1:]


class DeviceColumn(Column):
    """Numbers in a PyTorch tensor. The methods leave them there, but a look at `values` moves them to the
    host for good, so code that knows nothing of devices is still right.
    """

    held: Any  # the tensor, and then the array

    @classmethod
    def of(cls, tensor: tensors.Tensor, kind: int | None = None) -> Column:
        return cls((SCALAR if tensor.ndim == 1 else ARRAY) if kind is None else kind, _NO_VALUES, tensor)

    @property
    def tensor(self) -> tensors.Tensor:
        return None if type(held := self.held) is np.ndarray else held

    @property  # type: ignore[misc]
    def values(self) -> np.ndarray:  # type: ignore[override]
        if type(held := self.held) is not np.ndarray:
            self.held = held = foreign.array_of(held)
        return held  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.held.shape)

    @property
    def nbytes(self) -> int:
        return self.held.nbytes  # type: ignore[no-any-return]

    def layout(self) -> tuple[Any, ...]:
        if (tensor := self.tensor) is None:
            return super().layout()
        return self.kind, tensors.numpy_dtype(tensor.dtype), tuple(tensor.shape)[1:]

    def part(self, indices: np.ndarray | slice) -> Column:
        if (tensor := self.tensor) is None:
            return super().part(indices)
        if isinstance(indices, slice) and indices.step is None:
            return self.of(tensor[indices], self.kind)
        rows = tensors.upload(np.arange(len(tensor))[indices], tensor.device)
        return self.of(tensors.take(tensor, rows), self.kind)

    def reshaped(self, kind: int, shape: tuple[int, ...]) -> Column:
        return DeviceColumn(kind, _NO_VALUES, self.held.reshape(shape))

    def copy(self) -> Column:
        if (tensor := self.tensor) is None:
            return super().copy()
        if (copy := tensors.own_copy(tensor)) is None:
            return Column(self.kind, np.array(foreign.array_of(tensor)))
        return self.of(copy, self.kind)


Columns = dict[Path, Column]
_NO_VALUES = np.empty(0)


def moved_to(columns: Columns, device: tensors.Device) -> Columns:
    """With a tensor on this device for each column that can be one."""
    moved = dict(columns)
    for path, column in columns.items():
        if (tensor := column.tensor) is not None:
            if tensor.device != device:
                moved[path] = DeviceColumn.of(tensor.to(device), column.kind)
        elif tensors.torch_dtype(column.values.dtype) is not None:
            moved[path] = DeviceColumn.of(tensors.upload(column.values, device), column.kind)
    return moved


def on_host(columns: Columns) -> Columns:
    return {path: Column(c.kind, c.values) if c.tensor is not None else c for path, c in columns.items()}


def keep_for_current_stream(columns: Columns) -> None:
    for column in columns.values():
        if column.tensor is not None:
            tensors.keep_for_current_stream(column.tensor)


def objects(items: Iterable[Any], count: int) -> Column:
    return Column(OBJECT, np.fromiter(items, object, count))


def dense(array: np.ndarray) -> Column:
    return Column(SCALAR if array.ndim == 1 else ARRAY, array)


def column_of(items: Sequence[Any]) -> Column:
    """One array if the normalised items agree in type, dtype and shape; otherwise the items as they are."""
    first = items[0] if items else None
    kind = type(first)
    if len(set(map(type, items))) == 1:
        if kind in _PYTHON_DTYPES:
            with contextlib.suppress(OverflowError):
                return Column(PYTHON, np.array(items, _PYTHON_DTYPES[kind]))
        elif isinstance(first, np.ndarray | np.generic):
            dtype, shape = first.dtype, first.shape
            if all(item.shape == shape and item.dtype == dtype for item in items):
                return Column(ARRAY if kind is np.ndarray else SCALAR, np.array(items, dtype))
    return objects(items, len(items))


def stacked(items: list[Any]) -> np.ndarray | None:
    """Numbers or arrays of one shape as one array, promoted if need be; None if they do not stack."""
    if not items or not all(isinstance(item, _NUMBERS) for item in items):
        return None
    arrays = [np.asarray(item) for item in items]
    dtypes = {array.dtype for array in arrays}
    if len({array.shape for array in arrays}) > 1 or not all(map(is_numeric, dtypes)):
        return None
    return np.array(arrays, common_dtype(dtypes))


def join_columns(parts: Sequence[Columns], lengths: Sequence[int]) -> Columns:
    joined = {}
    for path in dict.fromkeys(path for part in parts for path in part):
        found = [part[path] for part in parts if path in part]
        if len(found) == len(parts) and len({column.layout() for column in found}) == 1:
            if on_device := [column.tensor for column in found if column.tensor is not None]:
                moved = [moved_to({path: column}, on_device[0].device)[path].tensor for column in found]
                joined[path] = DeviceColumn.of(tensors.joined(moved), found[0].kind)
                continue
            values = np.concatenate([column.values for column in found], dtype=found[0].values.dtype)
            joined[path] = Column(found[0].kind, values)
            continue
        items: list[Any] = []
        for part, length in zip(parts, lengths, strict=True):
            items += part[path].items() if path in part else [MISSING] * length
        joined[path] = objects(items, len(items))
    return joined


def records_of(columns: Columns, length: int) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = [{} for _ in range(length)]
    for (*parents, name), column in columns.items():
        for record, item in zip(records, column.items(), strict=True):
            if item is not MISSING:
                for parent in parents:
                    record = record.setdefault(parent, {})
                record[name] = item
    return records


def bad_field(index: int | None, path: Path, reason: object) -> RecordError:
    places = [f"record {index}"] * (index is not None) + [f"field {'.'.join(path)!r}"] * bool(path)
    return RecordError(f"{', '.join(places)}{': ' * bool(places)}{reason}. Nothing was written.")


def listed_records(records: Any, expected: str) -> list[Any]:
    rows = None
    is_one_value = isinstance(records, str | bytes) or (hasattr(type(records), "ndim") and records.ndim == 0)
    if not is_one_value:
        with contextlib.suppress(TypeError, RuntimeError):
            rows = iter(records)
    if rows is None:
        raise RecordError(f"{expected}, got {type(records).__name__}")
    return list(rows)


def columns_of_records(records: Sequence[Any], limits: Limits, stacks_large: bool = True) -> Columns:
    gathered: dict[Path, list[Any]] = {}
    if len(records) > 4 and _gather_alike(records, (), gathered, limits):
        return _as_columns(gathered, limits, stacks_large)
    gathered.clear()
    for index, record in enumerate(records):
        fields: dict[Path, Any] = {}
        try:
            mapping = record if type(record) is dict else as_mapping(record)
            if mapping is None:
                raise Unsupported(f"expected a mapping or a dataclass, got {type(record).__name__}")
            _flatten(mapping, (), fields, limits.depth, limits)
        except Unsupported as error:
            raise bad_field(index, error.path, error) from None
        for path, value in fields.items():
            items = gathered.get(path)
            if items is None:
                items = gathered[path] = [MISSING] * len(records)
            items[index] = value
    return _as_columns(gathered, limits, stacks_large)


def _as_columns(gathered: dict[Path, list[Any]], limits: Limits, stacks_large: bool) -> Columns:
    """Stacking copies. Arrays that are too large to be stored stay as they are until they are refused."""
    size = sum([items[0].nbytes for items in gathered.values() if type(items[0]) is np.ndarray])
    if size > min(limits.record_bytes, _MOST_STACKED_BYTES):
        return {path: objects(items, len(items)) for path, items in gathered.items()}
    if size >= _LARGE_BYTES and not stacks_large:
        return {
            path: objects(items, len(items)) if are_large_and_alike(items) else column_of(items)
            for path, items in gathered.items()
        }
    return {path: column_of(items) for path, items in gathered.items()}


def are_large_and_alike(items: list[Any]) -> bool:
    """Whether they are arrays that would stack, and that are cheaper to handle one by one than to copy."""
    if not items or type(first := items[0]) is not np.ndarray or first.nbytes < _LARGE_BYTES:
        return False
    return all(
        type(item) is np.ndarray and item.shape == first.shape and item.dtype == first.dtype for item in items
    )


def _gather_alike(
    records: Sequence[Any], prefix: Path, gathered: dict[Path, list[Any]], limits: Limits
) -> bool:
    """Field by field, for dicts with the same keys and plain values. False leaves it to `_flatten`."""
    if set(map(type, records)) != {dict} or len(set(map(len, records))) > 1 or not records[0]:
        return False
    for key in records[0]:
        path, items = (*prefix, key), [record.get(key, MISSING) for record in records]
        if type(key) is not str or not key.isascii() or len(gathered) >= limits.fields:
            return False
        if all_stored_as_they_are(items):
            gathered[path] = items
        elif len(path) >= limits.depth or not _gather_alike(items, path, gathered, limits):
            return False
    return True


def _flatten(
    mapping: Mapping[Any, Any], prefix: Path, fields: dict[Path, Any], depth: int, limits: Limits
) -> None:
    for key, value in mapping.items():
        path = (*prefix, key if type(key) is str and key.isascii() else _field_name(key))
        try:
            nested = None if type(value) in _LEAVES else as_mapping(value)
            if nested and all(isinstance(name, str) for name in nested):
                check_depth(depth - 1)
                _flatten(nested, path, fields, depth - 1, limits)
            elif (
                type(value) in (bytearray, memoryview)
                and (size := memoryview(value).nbytes) > limits.record_bytes
            ):
                raise Unsupported(too_large(size, limits.record_bytes))
            else:
                fields[path] = normalise(value, depth - 1)
        except Unsupported as error:
            error.path = error.path or path
            raise
        if len(fields) > limits.fields:
            raise Unsupported(f"more than limits.fields = {limits.fields} fields")


_LEAVES = frozenset({np.ndarray, float, int, bool, str, bytes, list, type(None)})


def _field_name(key: Any) -> str:
    if not isinstance(key, str):
        raise Unsupported(f"field names must be str, got {key!r}")
    return str(normalise(key, 0))


def columns_of_mapping(mapping: Mapping[str, Any], limits: Limits, prefix: Path = ()) -> Columns:
    """Columns from arrays, sequences, TensorDicts and nested mappings of these. Arrays are not copied."""
    if type(mapping) is not dict:
        try:
            if (rows := as_rows(mapping)) is not None:
                return (
                    _columns_of_sequence(rows, prefix, limits) if prefix else columns_of_records(rows, limits)
                )
            mapping = as_columns(mapping)
        except Unsupported as error:
            raise bad_field(None, prefix, error) from None
    columns = {}
    for key, value in mapping.items():
        if type(value) is np.ndarray and value.ndim and type(key) is str and value.dtype.kind in "biufc":
            columns[*prefix, key] = Column(SCALAR if value.ndim == 1 else ARRAY, value)
            continue
        try:
            path = (*prefix, _field_name(key))
            if holds_columns(value):
                check_depth(limits.depth - len(path))
                columns |= columns_of_mapping(value, limits, path)
            else:
                columns |= _columns_of_sequence(value, path, limits)
        except Unsupported as error:
            raise bad_field(None, (*prefix, str(key)), error) from None
    return columns


def holds_columns(value: Any) -> bool:
    """Unlike a tensorclass, a plain dataclass is always one record."""
    return not foreign.is_wrapped(value) if isinstance(value, Mapping) else foreign.is_tensordict(value)


def _columns_of_sequence(value: Any, path: Path, limits: Limits) -> Columns:
    # A copy, as on the way to the host, since simulators write each step into the same tensors.
    if tensors.is_off_host(value) and value.ndim and (copy := tensors.own_copy(value)) is not None:
        return {path: DeviceColumn.of(copy)}
    if foreign.is_jagged(value):
        value = as_rows(value)
    elif foreign.is_wrapped(value):
        value = value.tolist()
    array = as_array(value)
    if array is not None and array.dtype != object and array.ndim > (array.dtype.kind in "SU"):  # text is str
        return {path: dense(normalise(array, 0))}
    if not (isinstance(value, list | tuple | range) or (array is not None and array.ndim)):
        raise Unsupported(f"a column needs one value for each record, got {type(value).__name__}")
    items = value if array is None else array
    if not len(items):
        return {path: objects((), 0)}
    if type(items[0]) in _PYTHON_DTYPES and (numbers := column_of(list(items))).kind == PYTHON:
        return {path: numbers}
    found = columns_of_records([{path[-1]: item} for item in items], limits)
    return {path[:-1] + rest: column for rest, column in found.items()}
