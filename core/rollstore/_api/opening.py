"""The ways to get a handle."""

import os
from typing import Any

from rollstore._api.async_buffer import AsyncBuffer, Pending
from rollstore._api.buffer import Buffer
from rollstore._api.handle import Handle
from rollstore._api.protocols import PathLike
from rollstore._base.waiting import call
from rollstore._config.config import Target, make_config


def open(target: Target | None = None, **settings: Any) -> Buffer:
    """Open a buffer, by default a new one in memory.

    `target` is a URL, a path, a config file, a mapping of settings or a `StorageConfig`. Keywords
    override it.

    >>> with open("queue://", capacity=100) as buffer:
    ...     buffer.write({"reward": 1.0})
    array([0])
    """
    return Buffer(Handle(make_config(target, settings)))


def open_async(target: Target | None = None, **settings: Any) -> Pending[AsyncBuffer]:
    """Like `open`, for coroutines; use it with `await` or `async with`."""

    async def opened() -> AsyncBuffer:
        return AsyncBuffer(await call(True, Handle, make_config(target, settings), undo=Handle.close))

    return Pending(opened())


def restore(path: PathLike, target: Target | None = None, **settings: Any) -> Buffer:
    """Open a snapshot as a new buffer on any storage. Records that were leased are unread again.

    Stored settings come from the snapshot, unless they are given here.
    """
    return Buffer(Handle(make_config(target, settings), os.fspath(path)))
