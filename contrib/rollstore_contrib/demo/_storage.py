"""A scratch buffer on the storage that the user chose."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterator
from typing import Any

from rollstore import Buffer, ConfigError, StorageConfig, serve
from rollstore.plugins import open_argument, redact, require

_STORAGE_SETTINGS = {"storage_type", "path", "options", "name"}
_LEASE_SECONDS = 2


@contextlib.contextmanager
def scratch_buffer(storage: str, capacity: int, in_ray: bool) -> Iterator[Buffer]:
    # None overrides what a config file says, so that it chooses the storage and nothing else.
    names = {field.name for field in dataclasses.fields(StorageConfig)} - _STORAGE_SETTINGS
    settings: dict[str, Any] = dict.fromkeys(names)
    name = f"demo-{secrets.token_hex(4)}"
    if _exists(storage, name, settings):  # a plain JSONL file gives its lines to a buffer of any name
        raise ConfigError(f"{redact(storage)} holds records that the demo would use up: choose a new file")
    stored = {"capacity": capacity, "lease_seconds": _LEASE_SECONDS}
    if in_ray:
        settings |= {"wrap_in_ray": True, "ray_namespace": "rollstore-demo"}
        os.environ.setdefault("RAY_LOGGER_LEVEL", "error")  # or each process greets the cluster aloud
        os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")
    with _destroyed_at_end(open_argument(storage, name, **settings | stored)) as buffer:
        if in_ray:  # so that the children join this very cluster
            os.environ["RAY_ADDRESS"] = require("ray", "--ray").get_runtime_context().gcs_address
        if buffer.sharing not in ("private", "process"):
            yield buffer
            return
    # The demo's processes cannot share this storage, but they can share a server.
    with (
        serve(storage, **settings) as server,
        _destroyed_at_end(open_argument(server.url, name, **stored)) as buffer,
    ):
        yield buffer


@contextlib.contextmanager
def _destroyed_at_end(buffer: Buffer) -> Iterator[Buffer]:
    try:
        yield buffer
    finally:
        with buffer, contextlib.suppress(NotImplementedError):
            buffer.destroy()


def _exists(storage: str, name: str, settings: dict[str, Any]) -> bool:
    with contextlib.suppress(ConfigError), open_argument(storage, name, **settings | {"create": False}):
        return True
    return False
