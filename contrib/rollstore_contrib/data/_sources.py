"""Finds the reader for whatever the user gave as a source."""

import contextlib
import io
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from rollstore import Batch, ConfigError
from rollstore.plugins import redact, require
from rollstore_contrib.data import _files
from rollstore_contrib.data._arrays import Arrays
from rollstore_contrib.data._blocks import (
    BLOCK_ROWS,
    Block,
    column_of,
    length_of,
    rows_per_block,
    storable,
    weight,
)
from rollstore_contrib.data._format import Options, Source
from rollstore_contrib.data._gathering import claimed, gathered
from rollstore_contrib.data._handles import Named, buffer_records
from rollstore_contrib.data._names import usual_field
from rollstore_contrib.data._trajectories import with_next_columns

_DATABASES = {"sqlite", "postgresql", "postgres", "mysql", "mariadb", "duckdb", "mssql", "oracle"}


def blocks_of(given: Any, options: Options) -> Generator[Block]:
    listed = (
        isinstance(given, list | tuple) and given and all(isinstance(g, str | os.PathLike) for g in given)
    )
    for entry, each in enumerate(given if listed else [given]):
        with contextlib.closing(_blocks(each, options)) as blocks:
            for block in blocks:
                block.entry = entry
                yield block


def _blocks(given: Any, options: Options) -> Generator[Block]:
    if isinstance(given, os.PathLike):
        given = os.fspath(given)
    if isinstance(given, str) and is_buffer(given, options):
        source = Source(redact(given), io.BytesIO(), options)
        yield from gathered(buffer_records(Named(given, options.table), source.warn), source)
    elif isinstance(given, str) and not _is_database(given, options):
        with contextlib.closing(_files.sources(given, options)) as sources:
            for source, items in sources:
                yield from gathered(items, source)
    else:
        name = redact(given) if isinstance(given, str) else f"the {type(given).__name__}"
        source = Source(name, io.BytesIO(), options)
        yield from gathered(_items(given, source), source)


def is_buffer(text: str, options: Options) -> bool:
    if options.format is not None:
        return options.format == "buffer"
    is_redis = text.partition("://")[0].partition("+")[0] in ("redis", "rediss") and "://" in text
    named = is_redis or text.lower().endswith((".yaml", ".yml", ".toml"))
    return named or _files.is_jsonl_buffer(text)


def _is_database(text: str, options: Options) -> bool:
    scheme, separator, _ = text.partition("://")
    if not separator:
        return text.lower().endswith(".duckdb")
    asked = options.table is not None or options.query is not None
    return scheme.partition("+")[0] in _DATABASES or (asked and not _files.is_file_system(scheme))


def _items(given: Any, source: Source) -> Iterator[Any]:
    options, library = source.options, type(given).__module__.partition(".")[0]
    if hasattr(given, "update_priorities"):
        yield from buffer_records(given, source.warn)
    elif isinstance(given, str) or library == "sqlalchemy":
        from rollstore_contrib.data._formats.sql import read_database

        yield from read_database(given, source)
    elif isinstance(given, Batch):
        yield given
    elif isinstance(given, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        yield from _frame_blocks(given)
    elif library in ("ray", "datasets", "pyarrow") or hasattr(given, "__arrow_c_stream__"):
        from rollstore_contrib.data._formats.arrow import read_table

        for table in _arrow_tables(given, library, options):
            yield from read_table(table, source)
    elif isinstance(given, Mapping):
        columns = column_of(given)
        yield from claimed("read_arrays", Arrays(columns, source)) or _column_blocks(columns)
    elif isinstance(given, Iterable) and not isinstance(given, bytes | io.IOBase):
        yield from given
    else:
        raise ConfigError(f"cannot import {source.name}: give a path, a URL, a data set, a buffer or records")


def _column_blocks(columns: dict[str, Any]) -> Iterator[Block]:
    steps = min((length_of(columns[name]) for name in columns if usual_field(name)), default=-2)
    block = Block.of_columns(with_next_columns(columns, steps))
    block.rectangular = True
    return block.parts(min(BLOCK_ROWS, rows_per_block(weight(columns) / max(block.length, 1))))


def _frame_blocks(frame: Any) -> Iterator[Block]:
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    if not frame.columns.is_unique:
        raise ValueError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    for start in range(0, len(frame), BLOCK_ROWS):
        columns = {}
        for name, series in frame.iloc[start : start + BLOCK_ROWS].items():
            plain = getattr(series.dtype, "char", "O") != "O" and series.dtype.kind in "biufc"
            items = series if plain else series.astype(object).where(series.notna(), None)
            columns[str(name)] = series.to_numpy() if plain else storable(items.tolist())
        yield Block.of_columns(columns)


def _arrow_tables(given: Any, library: str, options: Options) -> Iterator[Any]:
    if library == "ray":
        execution = given.context.execution_options
        before, execution.preserve_order = execution.preserve_order, True  # steps must stay in order
        try:
            yield from given.iter_batches(batch_size=None, batch_format="pyarrow")
        finally:
            execution.preserve_order = before
    elif library == "datasets":
        if isinstance(given, Mapping):
            if options.table not in given and (options.table is not None or len(given) != 1):
                raise ConfigError(f"choose one of the splits {', '.join(given)} with table=")
            given = given[options.table or next(iter(given))]
        yield from given.with_format("arrow").iter(BLOCK_ROWS // 4)
    elif hasattr(given, "to_batches"):
        yield from given.to_batches()
    else:
        yield from require("pyarrow", "importing Arrow data").RecordBatchReader.from_stream(given)
