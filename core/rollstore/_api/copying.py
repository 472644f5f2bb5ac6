"""Snapshots whose file is on this machine, wherever the buffer runs, and copies by way of one."""

import contextlib
import dataclasses
import os
import tempfile

from rollstore._api.buffer import Buffer
from rollstore._api.handle import Handle
from rollstore._api.managing import existing, plugins_of
from rollstore._base.errors import ConfigError
from rollstore._config.config import StorageConfig
from rollstore._engine import commands
from rollstore._extensions.registry import find_backend
from rollstore._format.snapshot import SnapshotFile
from rollstore._sockets.connecting import is_served
from rollstore._storage.snapshot_files import ClientPath, full_path, opened_snapshot


def save_snapshot(source: StorageConfig, path: str) -> None:
    with existing(source) as handle:
        handle.engine.execute(commands.SaveSnapshot(ClientPath(full_path(path))))


def restore_snapshot(path: str, dest: StorageConfig) -> Buffer:
    check_destination(dest)
    with opened_snapshot(path := full_path(path), "rb") as file:
        SnapshotFile(file, path)  # so that a slip in its name creates nothing
    return Buffer(Handle(dest, ClientPath(path)))


def copy(source: StorageConfig, dest: StorageConfig) -> Buffer:
    """The new buffer has all that a snapshot has: ids, settings, acknowledgements and marks."""
    check_destination(dest)  # before the source is read, which may take long
    with tempfile.TemporaryDirectory(prefix="rollstore-") as folder:
        save_snapshot(source, snapshot := os.path.join(folder, "snapshot"))
        return Buffer(Handle(dest, ClientPath(snapshot)))


def check_destination(dest: StorageConfig) -> None:
    """Refuse a place where a command cannot leave a new buffer."""
    if dest.wrap_in_ray:
        return  # looking would start an actor; the restore itself refuses a buffer that exists
    if not is_served(dest) and find_backend(dest.storage_type or "", plugins_of(dest)).sharing == "private":  # type: ignore[attr-defined]
        raise ConfigError("a buffer in memory would end with this command: use a file such as copy.db")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(existing(dataclasses.replace(dest, cache_bytes=0)))
        except ConfigError:
            return
    raise ConfigError(f"{dest.name!r} already exists there: destroy it, or choose another name")
