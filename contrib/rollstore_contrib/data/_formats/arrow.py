"""Arrow data as blocks. Extension types are read through their storage, so none of their code runs."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore.plugins import require
from rollstore_contrib.data import _exact, _pickles
from rollstore_contrib.data._blocks import Block, items_of, rows_per_block, storable
from rollstore_contrib.data._cells import json_value
from rollstore_contrib.data._format import Format, Source
from rollstore_contrib.data._limits import Limits

AS_JSON = {b"rollstore": b"json"}
"""Marks an exported column whose values have no common Arrow type."""

_PANDAS_INDEX = "__index_level_0__"


def pyarrow() -> Any:
    return require("pyarrow", "Parquet and Arrow data")


class ArrowFile(Format):
    suffixes = (".arrow", ".feather")

    def read(self, source: Source) -> Iterator[Any]:
        is_stream = source.file.read(6) != b"ARROW1"
        source.file.seek(0)
        if is_stream:
            batches = pyarrow().ipc.open_stream(source.file)
        else:
            file = pyarrow().ipc.open_file(source.file)
            batches = map(file.get_batch, range(file.num_record_batches))
        for batch in batches:
            batch.validate(full=True)  # the offsets in a damaged file could point anywhere
            yield from read_table(batch, source)


def read_table(table: Any, source: Source) -> Iterator[Any]:
    """`table` is a Table or a RecordBatch."""
    limits, names = source.options.limits, table.schema.names
    if len(set(names)) < len(names):
        raise ValueError(f"two columns are named {max(names, key=names.count)!r}")
    source.unit = "row"
    size = rows_per_block(table.nbytes / max(table.num_rows, 1))
    for start in range(0, table.num_rows, size):
        part = table.slice(start, size)
        columns = {
            field.name: _column(array, field, limits, 1, _exact.TYPES in names)
            for field, array in zip(part.schema, part.columns, strict=True)
            if field.name != _PANDAS_INDEX
        }
        block = Block(columns, part.num_rows)
        if _exact.TYPES in names:
            yield from _exported_records(block, part.schema, limits)
        else:
            yield block


def _exported_records(block: Block, schema: Any, limits: Limits) -> Iterator[dict[str, Any]]:
    texts = [field.name for field in schema if field.metadata == AS_JSON]
    for record in block.records():
        types = json_value(record.pop(_exact.TYPES), limits)
        for name in texts:
            record[name] = record[name] and json_value(record[name], limits)
        yield _without_filling(record, types["nulls"]) | {_exact.TYPES: types["types"]}


def _without_filling(value: Any, nulls: Any) -> Any:
    """Arrow fills what a record lacks with nulls. `nulls` mirrors the record, and marks those it had."""
    if isinstance(value, dict):
        nulls = nulls or {}
        kept = ((key, item) for key, item in value.items() if item is not None or key in nulls)
        return {key: _without_filling(item, nulls.get(key)) for key, item in kept}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_without_filling(item, (nulls or {}).get(str(index))) for index, item in enumerate(value)]
    return value


def nulls_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        value = [list(pair) for pair in value.items()]
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {str(key): inner for key, item in parts if (inner := nulls_of(item)) or item is None} or None


def _column(array: Any, field: Any, limits: Limits, depth: int, as_lists: bool) -> Any:
    arrow = pyarrow()
    limits.check("depth", depth, "the nesting")
    if isinstance(array, arrow.ChunkedArray):
        array = array.combine_chunks()
    shape, pickled = _tensor_shape(array.type, field, limits), "pickled" in _extension(array.type, field)
    while isinstance(array, arrow.ExtensionArray | arrow.DictionaryArray):
        array = array.storage if isinstance(array, arrow.ExtensionArray) else array.dictionary_decode()
    kind, types = array.type, arrow.types
    if pickled:  # Ray does this to what Arrow has no type for, such as a tuple
        return [item and _pickles.loads(item, limits) for item in array.to_pylist()]
    if types.is_map(kind):
        array = array.cast(arrow.list_(arrow.struct([kind.key_field, kind.item_field])))
        rows = _column(array, None, limits, depth, as_lists)
        return [None if row is None else dict(pair.values() for pair in row) for row in rows]
    if types.is_struct(kind):
        fields = zip(kind, array.flatten(), strict=True)
        column = {each.name: _column(part, each, limits, depth + 1, as_lists) for each, part in fields}
        if shape is not None and column.keys() == {"data", "shape"}:  # tensors of varying shapes
            pairs = zip(column["data"], column["shape"], strict=True)
            return [None if data is None else np.reshape(data, size) for data, size in pairs]
        if column and not array.null_count:
            return column
        return _with_nulls(items_of(column) if column else [{} for _ in range(len(array))], array)
    if hasattr(kind, "value_field"):
        return _lists(array, shape, limits, depth, as_lists)
    numeric = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    if numeric and not array.null_count and not as_lists:
        return array.to_numpy(zero_copy_only=False)
    if types.is_temporal(kind) and getattr(kind, "unit", "") == "ns" and not types.is_duration(kind):
        array = array.cast(arrow.string())  # Python's times end at microseconds
    items = array.to_pylist()
    return items if numeric or types.is_string(kind) else storable(items)


def _lists(array: Any, shape: list[int] | None, limits: Limits, depth: int, as_lists: bool) -> Any:
    values = _column(array.flatten(), array.type.value_field, limits, depth + 1, as_lists)
    compute = require("pyarrow.compute", "Parquet and Arrow data")
    lengths = compute.list_value_length(array).fill_null(0).to_numpy()
    if isinstance(values, np.ndarray) and len(array) and not array.null_count and not np.ptp(lengths):
        fits = shape and math.prod(shape) == lengths[0]
        return values.reshape(len(array), *(shape if shape and fits else [lengths[0]]), *values.shape[1:])
    items = values if isinstance(values, np.ndarray) else items_of(values)
    ends = np.cumsum(lengths).tolist()
    return _with_nulls([items[start:end] for start, end in zip([0, *ends], ends, strict=False)], array)


def _with_nulls(items: list[Any], array: Any) -> list[Any]:
    return [None if null else item for item, null in zip(items, array.is_null().to_pylist(), strict=True)]


def _extension(kind: Any, field: Any) -> str:
    metadata = (field is not None and field.metadata) or {}
    return str(getattr(kind, "extension_name", None) or metadata.get(b"ARROW:extension:name", b"").decode())


def _tensor_shape(kind: Any, field: Any, limits: Limits) -> list[int] | None:
    """The shape of Arrow's and Ray's tensor types; empty where it varies."""
    name = _extension(kind, field)
    if "tensor" not in name:
        return None
    if (order := getattr(kind, "permutation", None)) and list(order) != sorted(order):
        raise ValueError("a tensor column has permuted axes: save it from a C-contiguous array")
    if "variable" in name:
        return []
    if hasattr(kind, "shape"):
        return list(kind.shape)
    stored = field.metadata[b"ARROW:extension:metadata"]
    shape = _pickles.loads(stored, limits) if stored.startswith(b"\x80") else json.loads(stored)
    return list(shape["shape"] if isinstance(shape, dict) else shape)
