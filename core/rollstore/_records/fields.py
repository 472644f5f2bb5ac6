"""Declared fields, such as `float32[17]` or `int32[*]`: parsing them and casting records to them."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollstore._base.errors import ConfigError
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, Column, DeviceColumn, bad_field, column_of, dense, objects
from rollstore._records.dtypes import is_ml_dtype, is_numeric, named_dtype
from rollstore._records.values import MISSING, Limits, Path, Unsupported, too_large

_DECLARATION = re.compile(r"\s*(\w+)\s*(?:\[\s*((?:\d+|\*)(?:\s*,\s*(?:\d+|\*))*)?\s*\])?\s*")
_TEXT_TYPES = {"str": str, "bytes": bytes}


class Field(NamedTuple):
    dtype: Any  # a NumPy dtype, str or bytes
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        name = getattr(self.dtype, "name", None) or self.dtype.__name__
        sizes = ",".join("*" if size is None else str(size) for size in self.shape)
        return f"{name}[{sizes}]" if sizes else str(name)

    def cast(self, array: np.ndarray, shape: tuple[int, ...], most_bytes: int) -> np.ndarray:
        """Cast one value or a whole column. `shape` is that of one value."""
        if not is_numeric(array.dtype) or (array.dtype.kind == "c" and self.dtype.kind != "c"):
            raise Unsupported(f"expected {self}, got values of dtype {array.dtype}")
        pairs = zip(self.shape, shape, strict=False)
        if len(shape) != len(self.shape) or any(size not in (None, actual) for size, actual in pairs):
            raise Unsupported(f"expected {self}, got shape {shape}")
        if (size := math.prod(shape) * self.dtype.itemsize) > most_bytes:
            raise Unsupported(too_large(size, most_bytes))
        if array.dtype == self.dtype:
            return array
        source = array.astype(np.float32) if is_ml_dtype(array.dtype) else array
        with np.errstate(all="ignore"):
            cast = source.astype(self.dtype)
            if self.dtype.kind in "biu":
                changed = (cast.astype(source.dtype) != source) | ((cast < 0) != (source < 0))
            else:
                changed = np.isfinite(source) & ~np.isfinite(cast)
        if changed.any():
            raise Unsupported(f"expected {self}, which cannot hold {source[changed].flat[0]}")
        return cast

    def cast_value(self, value: Any, most_bytes: int) -> Any:
        if value is MISSING:
            return value
        if self.dtype in _TEXT_TYPES.values() and type(value) is self.dtype:
            return value
        if isinstance(self.dtype, type) or value is None or type(value) in (str, bytes, dict):
            raise Unsupported(f"expected {self}, got {type(value).__name__}")
        try:
            array = np.asarray(value)
        except ValueError:
            raise Unsupported(f"expected {self}, got lists of uneven lengths") from None
        return self.cast(array, array.shape, most_bytes)[()]


@functools.lru_cache(maxsize=1024)
def parse_field(declaration: str) -> Field:
    match = _DECLARATION.fullmatch(declaration)
    dtype = _dtype(match[1]) if match else None
    if match is None or dtype is None or (isinstance(dtype, type) and match[2]):
        raise ConfigError(
            f"{declaration!r} is not a field type like 'float32[17]', 'int32[*]', 'bool' or 'str'"
        )
    sizes = match[2].split(",") if match[2] else []
    return Field(dtype, tuple(None if "*" in size else int(size) for size in sizes))


def _dtype(name: str) -> Any:
    if name in _TEXT_TYPES:
        return _TEXT_TYPES[name]
    for parse in (np.dtype, named_dtype):
        try:
            dtype = parse(name)
        except TypeError:
            continue
        return dtype if is_numeric(dtype) else None
    return None


def ragged_paths(batch: ColumnSet, declared: Mapping[str, str]) -> frozenset[Path]:
    """Also those that no record of the batch has, which can then be packed as empty."""
    paths = {".".join(path): path for path in batch.columns}
    return frozenset(paths.get(name, (name,)) for name, text in declared.items() if "*" in text)


def cast_fields(batch: ColumnSet, declared: Mapping[str, str], limits: Limits) -> ColumnSet:
    """Cast the declared fields that the records have. Other fields pass as they are."""
    columns = dict(batch.columns)
    for path, column in batch.columns.items():
        for end in range(1, len(path)):
            if (parent := ".".join(path[:end])) in declared:
                index = int(column.present().argmax())
                raise bad_field(index, path[:end], f"expected {declared[parent]}, got a mapping")
        if (declaration := declared.get(".".join(path))) is not None:
            columns[path] = _cast_column(column, parse_field(declaration), path, limits.record_bytes)
    return batch.with_columns(columns)


def _cast_column(column: Column, field: Field, path: Path, most_bytes: int) -> Column:
    ragged = None in field.shape
    if column.tensor is not None and column.layout()[1:] == field:
        return DeviceColumn.of(column.tensor)
    if column.kind != OBJECT and not ragged and not isinstance(field.dtype, type):
        try:
            return dense(field.cast(column.values, column.values.shape[1:], most_bytes))
        except Unsupported:
            pass  # the loop below finds the record at fault
    items = []
    for index, item in enumerate(column.items()):
        try:
            items.append(field.cast_value(str(item) if isinstance(item, np.str_) else item, most_bytes))
        except Unsupported as error:
            raise bad_field(index, path, error) from None
    return objects(items, len(items)) if ragged else column_of(items)
