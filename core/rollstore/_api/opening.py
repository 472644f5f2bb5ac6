"""The ways to get a handle, and to start and stop the servers behind one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rollstore._api.async_buffer import AsyncBuffer, Pending
from rollstore._api.buffer import Buffer, config_of
from rollstore._api.handle import Handle
from rollstore._api.protocols import PathLike
from rollstore._base.errors import ConfigError
from rollstore._base.waiting import call
from rollstore._config.config import Target, device_of, make_config
from rollstore._ray.joining import stop_remote_buffer
from rollstore._sockets.child import ServerProcess
from rollstore._sockets.host import MOST_MESSAGE_BYTES, message_limit
from rollstore._storage.snapshot_files import full_path

_Opener = TypeVar("_Opener", bound=Callable[..., Any])


def _noticing_none(opener: _Opener) -> _Opener:
    """Tells `open()` from `open(None)`, which is usually an unset variable, and gets a warning."""

    @functools.wraps(opener)
    def noticing(target: Target | None = {}, **settings: Any) -> Any:  # noqa: B006 (never changed)
        return opener({"path": None} if target is None else target, **settings)

    return cast(_Opener, noticing)


@_noticing_none
def open(target: Target | None = None, **settings: Any) -> Buffer:
    """Open a buffer, by default a new one in memory.

    `target` is a URL, a path, a config file, a mapping such as Hydra's config, or a `StorageConfig`. Keywords
    override it.

    >>> with open("queue://", capacity=100) as buffer:
    ...     buffer.write({"reward": 1.0})
    array([0])
    """
    return Buffer(Handle(make_config(target, settings)))


@_noticing_none
def open_async(target: Target | None = None, **settings: Any) -> Pending[AsyncBuffer]:
    """Like `open`, for coroutines; use it with `await` or `async with`."""

    async def opened() -> AsyncBuffer:
        return AsyncBuffer(await call(True, Handle, make_config(target, settings), undo=Handle.close))

    return Pending(opened())


def restore(path: PathLike, target: Target | None = None, **settings: Any) -> Buffer:
    """Open a snapshot as a new buffer on any storage. Records that were leased are unread again.

    Stored settings come from the snapshot, unless they are given here.
    """
    return Buffer(Handle(make_config(target, settings), full_path(path)))


def serve(
    target: Target | None = None,
    *,
    listen: str | None = None,
    max_message: int | str = MOST_MESSAGE_BYTES,
    **settings: Any,
) -> ServerProcess:
    """Serve the buffers in a storage from a child process. Clients open the result's `url`.

    `target` and the settings are those of `open`. By default it listens at a new socket that only this user
    can reach. Use it with `with`, or call `close`.
    """
    config = make_config(target, settings)
    device_of(config, served=True)  # which refuses any
    return ServerProcess(config, listen, message_limit(max_message))


def shutdown(target: Target | Buffer | AsyncBuffer | None = None, **settings: Any) -> bool:
    """Stop the Ray actors of a buffer, and return whether there were any.

    Takes the arguments of `open`, or an open buffer. All its handles stop working. Durable storage keeps
    its records; those of a `queue` are gone.
    """
    config = config_of(target)
    if config is None:
        config = make_config(target, settings | {"wrap_in_ray": True})  # type: ignore[arg-type]
    elif settings:
        raise ConfigError("shutdown takes an open buffer or the arguments of open, not both")
    elif not config.wrap_in_ray:
        raise ConfigError(f"{target} was opened without wrap_in_ray, so it has no actor: use close()")
    return stop_remote_buffer(config)
