"""Turns reads of a buffer into a Ray data set."""

import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray.data
from ray.data.block import BlockAccessor, BlockMetadata

from rollstore import Buffer, Reader

Part = Callable[[Reader], Iterator[dict[str, Any]]]
"""Gives the blocks of one read task, as columns."""

_BLOCK_BYTES = 16 << 20
_BLOCK_RECORDS = 1 << 16
_RECORDS_OF_UNKNOWN_SIZE = 256


def records_per_block(reader: Reader) -> int:
    if not isinstance(reader, Buffer):
        return _RECORDS_OF_UNKNOWN_SIZE
    stats = reader.stats()
    return int(min(max(_BLOCK_BYTES * stats["size"] // max(stats["bytes"], 1), 1), _BLOCK_RECORDS))


def dataset_of(reader: Reader, parts: Sequence[Part], **task_options: Any) -> Any:
    """Lazy if the reader is a buffer that other processes can open."""
    if isinstance(reader, Buffer) and reader.sharing in ("host", "network"):
        source = _RollstoreDatasource(pickle.dumps(reader), parts, reader.stats()["bytes"])
        return ray.data.read_datasource(source, override_num_blocks=len(parts), **task_options)
    blocks = [block for part in parts for block in map(BlockAccessor.batch_to_block, part(reader))]
    return ray.data.from_blocks(blocks) if blocks else ray.data.from_items([])


class _RollstoreDatasource(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, handle: bytes, parts: Sequence[Part], size: int) -> None:
        super().__init__()
        self._handle, self._parts, self._size = handle, parts, size

    def get_name(self) -> str:
        return "Rollstore"

    def estimate_inmemory_data_size(self) -> int:
        return self._size

    def get_read_tasks(self, parallelism: int, per_task_row_limit: int | None = None, **_: Any) -> list[Any]:
        size = self._size // len(self._parts)
        metadata = BlockMetadata(num_rows=None, size_bytes=size, input_files=None, exec_stats=None)
        # Ray 2.48 neither gives nor takes a limit.
        limit = {} if per_task_row_limit is None else {"per_task_row_limit": per_task_row_limit}
        return [
            ray.data.ReadTask(functools.partial(_blocks, self._handle, part), metadata, **limit)
            for part in self._parts
        ]


def _blocks(handle: bytes, part: Part) -> Iterator[Any]:
    # Unpickled here, so that the handle is opened only by the task that reads it, and closed again.
    with pickle.loads(handle) as buffer:
        yield from map(BlockAccessor.batch_to_block, part(buffer))
