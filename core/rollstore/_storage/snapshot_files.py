"""Opens a snapshot's file, on any file system that fsspec knows."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import IO

from rollstore._base.errors import BackendError, ConfigError
from rollstore._base.secrets import redact, scrub, secrets_in
from rollstore._format.snapshot import MAGIC


class ClientPath(str):
    """A path that the client opens itself, even for a buffer in Ray, whose actor would open any other."""


def full_path(path: str | os.PathLike[str]) -> str:
    """A server has a working directory of its own."""
    return name if "://" in (name := os.fspath(path)) else os.path.abspath(os.path.expanduser(name))


@contextlib.contextmanager
def opened_snapshot(path: str, mode: str) -> Iterator[IO[bytes]]:
    """A file that is being written gets its name only once it is whole."""
    import fsspec

    try:
        system, name = fsspec.core.url_to_fs(path)
    except (ValueError, ImportError) as error:
        raise ConfigError(f"snapshot {redact(path)}: {scrub(str(error), secrets_in(path))}") from None
    try:
        if system.isdir(name):
            raise ConfigError(f"snapshot {redact(path)} is a folder: name a file")
        if mode == "rb":
            with system.open(name, mode) as file:
                yield file
            return
        if system.exists(name):
            with system.open(name, "rb") as old:
                if not MAGIC.startswith(old.read(len(MAGIC))):
                    raise ConfigError(f"{redact(path)} exists and is not a snapshot: choose another name")
        draft = f"{name}.{secrets.token_hex(4)}.part"
        try:
            with system.open(draft, mode) as file:
                yield file
                if "file" in system.protocol:
                    file.flush()
                    os.fsync(file.fileno())
            system.mv(draft, name)
        except BaseException:
            with contextlib.suppress(OSError):
                system.rm(draft)
            raise
    except FileNotFoundError:
        raise ConfigError(f"snapshot {redact(path)}: no such file or folder") from None
    except OSError as error:
        raise BackendError(f"snapshot {redact(path)}: {scrub(str(error), secrets_in(path))}") from None
