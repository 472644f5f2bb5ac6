"""The snapshot of a sharded buffer: those of its shards in one file, on the client's node."""

import contextlib

from rollstore._base.waiting import run
from rollstore._format.snapshot import MAGIC, SnapshotFile, write_shard_ends
from rollstore._service import messages, snapshot_transfer
from rollstore._service.connection import Connection
from rollstore._service.transport import Transport
from rollstore._sharding.fanout import together
from rollstore._storage.snapshot_files import opened_snapshot


def save(shards: list[Connection], path: str) -> None:
    with opened_snapshot(path, "wb") as file, contextlib.ExitStack() as stack:
        for shard in shards:  # a server drops the snapshot of a silent client
            stack.enter_context(shard.staying_in_touch())
        numbers, ends = run(together(shard.call(messages.StartSnapshot()) for shard in shards)), []
        file.write(MAGIC)
        for shard, number in zip(shards, numbers, strict=True):
            snapshot_transfer.fetch(shard, number, file)
            ends.append(file.tell())
        write_shard_ends(file, ends)


def send(shards: list[Transport], handle: int, path: str) -> None:
    """Give each server its part, for the first `Join` of this handle."""
    with opened_snapshot(path, "rb") as file:
        ends = SnapshotFile(file, path).shard_ends(len(shards))
        for shard, start, end in zip(shards, [len(MAGIC), *ends], ends, strict=False):
            file.seek(start)
            snapshot_transfer.send(shard, handle, file, end - start)
