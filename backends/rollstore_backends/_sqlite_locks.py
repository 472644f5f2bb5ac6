"""Keeps SQLite's "this file is in use" locks from being lost.

They are POSIX locks, which a process loses when it closes any descriptor of the file, as after copying it.
Another process would then take itself for the last user, and delete the write-ahead log from under this one.
So on Linux the same bytes are also locked in a way that belongs to one descriptor.
"""

import contextlib
import fcntl
import os
import struct
import threading
from collections import Counter
from collections.abc import Iterator

_IN_USE_BYTES = {"": (0x4000_0002, 510), "-shm": (128, 1)}  # by suffix, from SQLite's file format
_SET_LOCK = getattr(fcntl, "F_OFD_SETLK", None)

_descriptors: dict[tuple[str, str], int] = {}  # by file and suffix
_connections = Counter[str]()
_guard = threading.RLock()


def connecting(file: str) -> None:
    with _guard:
        _connections[file] += 1


def hold(file: str) -> None:
    """Call it once the file is in WAL mode and has been read."""
    with _guard:
        _close_unused()
        for suffix in _IN_USE_BYTES if _SET_LOCK else ():
            with contextlib.suppress(OSError):  # SQLite's own locks still stand
                if (file, suffix) not in _descriptors:
                    _descriptors[file, suffix] = os.open(file + suffix, os.O_RDONLY)
                _lock(file, suffix, fcntl.F_RDLCK)


@contextlib.contextmanager
def disconnecting(file: str) -> Iterator[None]:
    """The last connection must find the bytes free, to merge the log into the file as it closes."""
    with _guard:
        _connections[file] -= 1
        if not _connections[file]:
            del _connections[file]
            for suffix in _IN_USE_BYTES:
                with contextlib.suppress(KeyError, OSError):
                    _lock(file, suffix, fcntl.F_UNLCK)
        yield
        _close_unused()


def _lock(file: str, suffix: str, kind: int) -> None:
    request = struct.pack("hhqqi4x", kind, os.SEEK_SET, *_IN_USE_BYTES[suffix], 0)
    fcntl.fcntl(_descriptors[file, suffix], _SET_LOCK or 0, request)


def _close_unused() -> None:
    """Closing would cost any other connection in this process its locks, so wait until there can be none."""
    for (file, suffix), descriptor in list(_descriptors.items()):
        with contextlib.suppress(KeyError, OSError):  # a finalizer may have come in between
            if not os.fstat(descriptor).st_nlink or not (_connections[file] or os.path.exists(f"{file}-shm")):
                os.close(_descriptors.pop((file, suffix)))


def _forget_parents() -> None:
    """An inherited descriptor shares its locks with the parent."""
    while _descriptors:
        os.close(_descriptors.popitem()[1])


os.register_at_fork(after_in_child=_forget_parents)
