"""A buffer or another reader as a Ray Data source."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rollstore import Batch, Buffer, ConfigError, Reader
from rollstore_contrib.trainers._buffers import BufferOrTarget, existing
from rollstore_contrib.trainers._datasource import dataset_of, records_per_block

__all__ = ["read_buffer"]

_Transform = Callable[[Batch], Batch] | None
# Every task opens a handle, which replays the buffer's log, so a few large tasks beat many small ones.
_BYTES_PER_TASK = 128 << 20


def read_buffer(
    buffer: BufferOrTarget | Reader, *, transform: _Transform = None, tasks: int | None = None
) -> Any:
    """The stored records as a `ray.data.Dataset`, with nested fields as columns such as "obs.image".

    `buffer` is any `Reader` or anything that `rollstore.open` takes. `transform` changes each Batch, for
    example to add its metadata as fields. `tasks` read in parallel; by default there is one for each 128 MiB.
    """
    if tasks is not None and (not isinstance(tasks, int | np.integer) or tasks < 1):
        raise ConfigError(f"tasks must be None or a whole number of at least 1, got {tasks!r}")
    with existing(buffer) as opened:
        if not isinstance(opened, Buffer):
            return dataset_of(opened, [functools.partial(_read_all, transform)])
        stats = opened.stats()
        tasks = tasks or stats["bytes"] // _BYTES_PER_TASK + 1
        # Tasks own ranges of ids, because offsets shift when records leave before a task runs.
        offset_of_id = {0: 0}
        for offset in sorted({stats["size"] * task // tasks for task in range(tasks)} - {0}):
            for batch in itertools.islice(opened.scan(1, offset=offset), 1):
                offset_of_id[int(batch.ids[0])] = offset
        parts = [
            functools.partial(_read_range, first, end, offset_of_id[first], transform)
            for first, end in zip(sorted(offset_of_id), [*sorted(offset_of_id)[1:], math.inf], strict=True)
        ]
        return dataset_of(opened, parts)


def _read_all(transform: _Transform, reader: Reader) -> Iterator[dict[str, Any]]:
    return (_block(batch, transform) for batch in reader.scan(records_per_block(reader)) if len(batch))


def _block(batch: Batch, transform: _Transform) -> dict[str, Any]:
    batch = batch if transform is None else transform(batch)
    return dict(_flat({name: batch.get(name) for name in batch}))


def _read_range(
    first: int, end: float, offset: int, transform: _Transform, buffer: Reader
) -> Iterator[dict[str, Any]]:
    for batch in _scan_from(buffer, first, offset):
        own = batch.select((batch.ids >= first) & (batch.ids < end))
        if len(own):
            yield _block(own, transform)
        if batch.ids[-1] + 1 >= end:
            return


def _scan_from(buffer: Reader, first: int, offset: int) -> Iterator[Batch]:
    """A scan that starts at the id `first` or before it. `offset` is where that id last was."""
    size = records_per_block(buffer)
    batches = buffer.scan(size, offset=offset)
    head = next(batches, None)
    if head is not None and (head.ids[0] <= first or not offset):
        return itertools.chain([head], batches)
    return buffer.scan(size)


def _flat(columns: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, column in columns.items():
        if isinstance(column, dict):
            yield from _flat(column, f"{prefix}{name}.")
        elif isinstance(column, np.ndarray) and column.dtype.type.__module__ == "ml_dtypes":
            yield prefix + name, column.astype(np.float32)  # Arrow has no bfloat16 or float8
        else:
            yield prefix + name, column
