"""Buffers that are given either open or by name."""

import contextlib
import os
from collections.abc import Callable, Iterator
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


def buffer_records(buffer: Any, warn: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """The records of another buffer, with their metadata as an exported file has it."""
    with opened(buffer, create=False) as reader:
        if hasattr(reader, "stats") and (lost := list(_left_behind(reader.stats()))):
            warn(
                f"an import takes only records, and gives them new ids. It leaves behind {'; '.join(lost)}. "
                "To keep everything, use `rollstore copy`, or a snapshot."
            )
        for batch in scanned(reader):
            if batch.present(METADATA["priority"]).all():  # an export that was opened as a JSONL buffer
                yield from batch.records()
            else:
                yield from (record | metadata for record, metadata in exported_records(batch))


def _left_behind(stats: dict[str, Any]) -> Iterator[str]:
    subscriptions = stats["subscriptions"]
    if aside := max(counts["set_aside"] for counts in subscriptions.values()):
        yield f"the records that are set aside ({aside:,})"
    unread = {name: sum(counts.values()) - counts["set_aside"] for name, counts in subscriptions.items()}
    if ahead := [repr(name) for name, count in unread.items() if count < stats["size"]]:
        yield f"the acknowledgements of {', '.join(ahead)}, so those records are unread again"
    if stats["incomplete_groups"]:
        yield f"which groups are incomplete ({stats['incomplete_groups']:,})"
    if stats["marks"]:
        yield f"the marks {', '.join(map(repr, stats['marks']))}"
    with rollstore.open("queue://") as new:
        defaults = new.stats()["settings"]
    if changed := [name for name, value in stats["settings"].items() if value != defaults[name]]:
        yield f"the settings {', '.join(changed)}"
