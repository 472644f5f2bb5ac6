"""Buffers that are given either open or by name."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import rollstore
from rollstore.plugins import open_argument
from rollstore_contrib.data._blocks import rows_per_block
from rollstore_contrib.data._exact import exported_records
from rollstore_contrib.data._names import METADATA

CACHE_BYTES = 8 << 20  # each record passes once, so a cache would only hold memory


class Named(NamedTuple):
    """A buffer as a command's user gives it."""

    argument: str
    name: str | None


def opened(buffer: Any, **settings: Any) -> contextlib.AbstractContextManager[Any]:
    """A handle that was given stays open; one opened here is closed on exit."""
    if isinstance(buffer, str | os.PathLike):
        buffer = Named(os.fspath(buffer), None)
    if isinstance(buffer, Named):
        return open_argument(*buffer, cache_bytes=CACHE_BYTES, **settings)
    if isinstance(buffer, rollstore.AsyncBuffer):
        raise rollstore.ConfigError("import and export need a Buffer, not an AsyncBuffer")
    if hasattr(buffer, "scan"):
        return contextlib.nullcontext(buffer)
    return rollstore.open(buffer, **settings)


def scanned(reader: Any) -> Iterator[rollstore.Batch]:
    """All records, in batches of a few megabytes."""
    stats = reader.stats() if hasattr(reader, "stats") else {"bytes": 1 << 14, "size": 1}
    return reader.scan(rows_per_block(stats["bytes"] / max(stats["size"], 1)))  # type: ignore[no-any-return]


def buffer_records(buffer: Any) -> Iterator[dict[str, Any]]:
    """The records of another buffer, with their metadata as an exported file has it."""
    with opened(buffer, create=False) as reader:
        for batch in scanned(reader):
            if batch.present(METADATA["priority"]).all():  # an export that was opened as a JSONL buffer
                yield from batch.records()
            else:
                yield from (record | metadata for record, metadata in exported_records(batch))
