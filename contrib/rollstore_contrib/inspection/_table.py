"""Copies records to Parquet files, and makes one DuckDB view of them however they differ."""

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstore import Batch, RecordError


def view_of(batches: Iterable[Batch], folder: Path) -> str:
    """The SELECT statement that gives all these records. `folder` gets the files."""
    names = _ColumnNames()
    parts: dict[Any, list[str]] = {}  # the files of each schema
    for number, batch in enumerate(itertools.chain([Batch({})], batches)):  # an empty table has columns too
        columns = _metadata(batch)
        names.taken.update(columns)
        columns |= {names[field]: _field(batch, field) for field in batch}
        table, path = pa.table(columns), str(folder / f"{number}.parquet")
        pq.write_table(table, path, use_dictionary=False)
        parts.setdefault(table.schema, []).append(path)
    as_text = {
        name for name in names.values() if not _agree([s.field(name) for s in parts if name in s.names])
    }
    return " UNION ALL BY NAME ".join(_select(schema, paths, as_text) for schema, paths in parts.items())


class _ColumnNames(dict[str, str]):
    """SQL ignores letter case, so a field whose name is taken gets a number."""

    def __init__(self) -> None:
        self.taken: set[str] = set()

    def __missing__(self, field: str) -> str:
        stem = field.replace("\0", "") or "_"
        candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
        name = self[field] = next(name for name in candidates if name.lower() not in self.taken)
        self.taken.add(name.lower())
        return name


def _metadata(batch: Batch) -> dict[str, Any]:
    return {
        "_id": pa.array(batch.ids),
        "_priority": pa.array(batch.priorities),
        "_version": pa.array(batch.versions, mask=batch.versions < 0),
        "_group": _texts(batch.groups),
        "_episode": pa.array(batch.episodes, mask=batch.episodes < 0),
        "_uses": pa.array(batch.uses),
    }


def _field(batch: Batch, name: str) -> Any:
    column = batch.get(name)
    with contextlib.suppress(RecordError, pa.ArrowException, UnicodeError):
        table = Batch({"values": column}).to_arrow()
        pq.write_table(table.slice(0, 0), pa.MockOutputStream())  # Parquet lacks some of Arrow's types
        absent = ~batch.present(name)  # NULL, and not a struct of NULLs
        return table["values"].take(pa.array(np.arange(len(batch)), mask=absent))
    return _texts(record.get(name) for record in batch.records())


def _texts(values: Iterable[Any]) -> Any:
    with np.printoptions(threshold=1 << 62, linewidth=1 << 62, legacy="1.21"):
        texts = [None if value is None else str(value).encode(errors="backslashreplace") for value in values]
    return pa.array(texts, pa.string())


def _agree(fields: list[Any]) -> bool:
    """Whether one SQL type holds a field's values from all files."""
    numeric = (pa.types.is_null, pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating)
    if all(any(is_kind(field.type) for is_kind in numeric) for field in fields):
        return True
    try:
        pa.unify_schemas([pa.schema([field]) for field in fields], promote_options="permissive")
    except pa.ArrowException:
        return False
    return True


def _select(schema: Any, paths: list[str], as_text: set[str]) -> str:
    columns = []
    for field in schema:
        name = _quoted(field.name, '"')
        value = "NULL" if pa.types.is_null(field.type) else name
        columns.append(f"{value}{'::VARCHAR' * (field.name in as_text)} AS {name}")
    files = ", ".join(_quoted(path, "'") for path in paths)
    return f"SELECT {', '.join(columns)} FROM read_parquet([{files}])"


def _quoted(text: str, mark: str) -> str:
    return mark + text.replace(mark, 2 * mark) + mark
