"""Parquet files, with a row for each record or for each RLlib episode."""

from collections.abc import Iterator
from typing import IO, Any

import msgspec
import numpy as np

from rollstore import Batch
from rollstore.plugins import require
from rollstore_contrib.data import _exact
from rollstore_contrib.data._blocks import ABSENT, Block, is_gap, rows_per_block
from rollstore_contrib.data._format import Format, Source
from rollstore_contrib.data._formats.arrow import AS_JSON, nulls_of, pyarrow, read_table
from rollstore_contrib.data._spool import spool


def _parquet() -> Any:
    return require("pyarrow.parquet", "Parquet")


class Parquet(Format):
    suffixes: tuple[str, ...] = (".parquet", ".pq")

    def read(self, source: Source) -> Iterator[Any]:
        # Without these two settings a whole row group is held, and that may be the whole file.
        file = _parquet().ParquetFile(
            source.file, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
        )
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = max(group.num_rows, 1)
            source.options.limits.check("decompressed_bytes", group.total_byte_size // rows, "a row")
            # On a damaged footer `group.column` aborts the process. A read of no rows raises instead.
            next(file.reader.iter_batches(0, [index], use_threads=False), None)
            columns = [group.column(number) for number in range(group.num_columns)]
            size = sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)
            row_bytes = size // rows
            source.options.limits.check("decompressed_bytes", row_bytes, "a row")
            for batch in file.iter_batches(rows_per_block(row_bytes), [index], use_threads=False):
                yield from read_table(batch, source)

    def write(self, batches: Iterator[Batch], file: IO[bytes]) -> None:
        """A file has one schema, so a first pass finds the type that fits each field throughout."""
        arrow, fields = pyarrow(), _Schema()
        with spool() as blocks:
            for batch in batches:
                blocks.add(fields.add(batch))
            schema = fields.schema()
            with _parquet().ParquetWriter(file, schema, write_page_checksum=True) as writer:
                for block in blocks:
                    arrays = [_array(block.columns.get(f.name, [ABSENT] * block.length), f) for f in schema]
                    writer.write_table(arrow.Table.from_arrays(arrays, schema=schema))


class _Schema:
    """Each field's Arrow type, which is None for one that has to be written as JSON text."""

    def __init__(self) -> None:
        self._types: dict[str, Any] = {}
        self._forms: set[bytes] = set()
        self._regular = True

    def add(self, batch: Batch) -> Block:
        rows = []
        for record, metadata in _exact.exported_records(batch):
            form = msgspec.json.encode({"types": _exact.types_of(record), "nulls": nulls_of(record)})
            if self._regular:
                self._forms.add(form + msgspec.json.encode(list(record)))
                self._regular = len(self._forms) == 1 and all(map(_is_native, record.values()))
            rows.append(record | metadata | {_exact.TYPES: form.decode()})
        block = Block.of_records(rows)
        for name, items in block.columns.items():
            if self._types.get(name, True) is not None:
                self._types[name] = _common_type(items, self._types.get(name))
        return block

    def schema(self) -> Any:
        arrow = pyarrow()
        types = {name: kind if _is_writable(kind) else None for name, kind in self._types.items()}
        if self._regular and None not in types.values():
            types.pop(_exact.TYPES, None)  # the columns say it all
        return arrow.schema(
            arrow.field(name, arrow.string(), metadata=AS_JSON) if kind is None else arrow.field(name, kind)
            for name, kind in types.items()
        )


def _is_native(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        plain = value.dtype.kind in "biuf" and value.dtype.isnative and value.dtype.type.__module__ == "numpy"
        return plain and (isinstance(value, np.generic) or (value.ndim > 0 and value.size > 0))
    return isinstance(value, int | float | str | bytes)


def _for_arrow(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and _is_native(value):
        return [_for_arrow(part) for part in np.asarray(value)] if value.ndim > 1 else value
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _for_arrow(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_arrow(item) for item in value]
    if isinstance(value, float):
        return value
    return None if value is ABSENT else _exact.plain(value)


def _inferred(items: list[Any]) -> Any:
    arrow, first = pyarrow(), items[0]
    alike = isinstance(first, np.ndarray) and _is_native(first)
    if not alike or not all(_exact.types_of(item) == _exact.types_of(first) for item in items):
        binary = all(is_gap(item) or isinstance(item, bytes) for item in items)
        values = [item if binary and item is not ABSENT else _for_arrow(item) for item in items]
        return arrow.array(values)
    array = arrow.array(np.array(items).reshape(-1))
    for width in reversed(first.shape):
        array = arrow.ListArray.from_arrays(np.arange(0, len(array) + 1, width, dtype=np.int32), array)
    return array


def _common_type(items: list[Any], earlier: Any) -> Any:
    arrow = pyarrow()
    try:
        kinds = {_inferred(items).type, earlier or arrow.null()}
        if {arrow.string(), arrow.binary()} <= kinds:
            return None  # Arrow would turn the text into bytes
        schemas = [arrow.schema([("", kind)]) for kind in kinds]
        return arrow.unify_schemas(schemas, promote_options="permissive")[0].type
    except (arrow.ArrowException, TypeError, OverflowError):
        return None


def _is_writable(kind: Any) -> bool:
    """Parquet has no form for a mapping without keys."""
    if kind is None or (pyarrow().types.is_struct(kind) and not kind.num_fields):
        return False
    return all(_is_writable(kind.field(index).type) for index in range(kind.num_fields))


def _array(items: list[Any], field: Any) -> Any:
    if field.metadata == AS_JSON:
        texts = [None if item is ABSENT else msgspec.json.encode(_exact.plain(item)) for item in items]
        return pyarrow().array(texts, field.type)
    array = _inferred(items)
    return array if array.type == field.type else pyarrow().array(array.to_pylist(), field.type)
